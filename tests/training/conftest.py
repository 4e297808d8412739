import multiprocessing

import pytest

from tests.training.scenes import write_scenes

# A fork server's workers are sent everything by pickle, as spawned ones are, but they share these slow imports.
multiprocessing.set_forkserver_preload(["torch.utils.data", "gbc_webmix"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Read only."""
    return write_scenes(tmp_path_factory.mktemp("made") / "scenes")
