"""One headless Chromium, and one page. Without a browser its tests skip, unless GBC_TEST_BROWSER demands one."""

import os
import shutil

import pytest

from gbc_webmix import show
from tests.gallery.scenes import painting, plate, yard
from tests.support import data
from tests.support.browser import Browser


@pytest.fixture(scope="package")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("GBC_TEST_BROWSER") else pytest.skip)("there is no chromium on PATH")
    running = Browser(program, tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.reported("Runtime.exceptionThrown")


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """The keys k0 to k4 are the train split, and t0 is the test split."""
    root = tmp_path_factory.mktemp("scenes")
    data.write_graphs(root / data.SMALL / "train", [yard(), data.simple_graph(), None, plate(), painting()])
    data.write_graphs(root / data.SMALL / "test", [None], keys=["t0"])
    return root


@pytest.fixture(scope="package")
def page(source, tmp_path_factory):
    show(source, out=(file := tmp_path_factory.mktemp("page") / "page.html"))
    return file
