"""The card on its way to the Hub: deleted blocks, a mirror's credit, and exports alone."""

import io
import json
import re

import pytest
from PIL import Image

from gbc_webmix import card, convert, publish, report
from tests.support import data
from tests.support.cards import OWNERS, blocks_in, no_charts, text_of, with_facts, without_block  # noqa: F401
from tests.support.data import SMALL
from tests.support.run import run_snippet

pytestmark = pytest.mark.publishes


def published(hub, repo):
    return hub.files(repo)["README.md"].decode()


def test_deleted_blocks_stay_deleted_and_can_come_back(hub, repo, release):
    with_facts(release)
    publish(release, repo, workers=1)
    hub.put(repo, {"README.md": without_block(published(hub, repo), "splits").encode()})
    (release / "README.md").write_text(without_block(text_of(release), "columns"))
    assert "stay so: splits" in str(publish(release, repo, workers=1).notes)
    assert not {"splits", "columns"} & set(blocks_in(published(hub, repo)))
    card(release, add="columns")
    publish(release, repo, include="README.md", workers=1)
    assert {"splits", "columns", "example"} <= set(blocks_in(published(hub, repo)))


def test_a_mirror_gets_the_credit_and_its_source_none(hub, repo, release, out):
    (release / "README.md").write_text(OWNERS)
    hub.put_folder(repo, release)
    for target in (f"{repo}-mirror", repo):
        publish(repo, target, to="parquet", variant=SMALL, split="val", workers=1)
    mirror = published(hub, f"{repo}-mirror")
    assert "license: cc-by-4.0" in mirror and f"datasets/{repo})" in mirror and "Thanks to Ada" in mirror
    convert(repo, out, variant=SMALL, split="test", workers=1)
    card(out)
    publish(out, repo, workers=1)
    assert blocks_in(published(hub, repo)) == ["loading"] and "export_report.json" not in hub.files(repo)


def test_buckets_keep_their_card(hub, repo, release, out):
    convert(release, out, "buckets", base=32, workers=1)
    with_facts(out, license="mit")
    publish(out, repo, workers=1)
    assert blocks_in(published(hub, repo)) == blocks_in(text_of(out))
    assert f'snapshot_download("{repo}"' in published(hub, repo) and publish(out, repo, workers=1).commits == 0


def test_a_mirror_that_is_made_on_the_way_up_gets_a_card_that_follows_its_splits(hub, repo, release):
    with_facts(release, license="mit", name="Streets")
    for split, samples in (("val", 6), ("train", 30)):
        publish(release, repo, to="parquet", variant=SMALL, split=split, workers=1)
        assert f"{samples} images" in published(hub, repo) and "images.zip" not in published(hub, repo)
        assert json.loads(hub.files(repo)["export_report.json"])["gbc_webmix"]["samples"] == samples
    assert "license: mit" in published(hub, repo) and "# Streets" in published(hub, repo)
    assert publish(release, repo, to="parquet", variant=SMALL, split="train", workers=1).commits == 0


@pytest.mark.parametrize("way", ["publish --to", "card"])
def test_the_snippet_stands_beside_the_owners_section_on_use_and_runs(hub, repo, release, way):
    (release / "README.md").write_text("# Mine\n\n## How to use\n\nUnzip it.\n\n## Evaluation\n\nAsk.\n")
    if way == "card":
        convert(release, release, variant=SMALL, workers=1)
        report(release)
        card(release)
        publish(release, repo, workers=1)
    else:
        hub.put_folder(repo, release)
        publish(repo, repo, to="parquet", variant=SMALL, workers=1)
    text = published(hub, repo)
    (snippet,) = re.findall(r"```python\n(from datasets.*?)```", text.partition("## Evaluation")[0], re.DOTALL)
    assert text.partition("Unzip it.")[2].lstrip().startswith("<!-- gbc-webmix:begin loading")
    row = next(iter(run_snippet(snippet)))
    assert "meta" not in row
    assert row["image"].tobytes() == Image.open(io.BytesIO(data.image_of(row["key"], SMALL))).tobytes()


def test_no_figure_goes_up_that_the_card_does_not_show(hub, owned, release):
    report(release)
    card(release)
    done = publish(release, owned, workers=1)
    text, figures = published(hub, owned), {f"figures/{file.name}" for file in (release / "figures").iterdir()}
    assert {path for path in figures if path in text} == figures & hub.files(owned).keys()
    assert figures - hub.files(owned).keys() == figures & set(done.left_behind)
