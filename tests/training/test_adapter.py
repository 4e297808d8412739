"""What gbc_shards/training/adapter.py needs of `datasets` beyond its public interface.

When a new version of `datasets` breaks a stream, these tests say what it changed.
"""

import ast
import inspect
from pathlib import Path

import datasets
import pytest
from datasets import iterable_dataset as stock
from datasets.distributed import split_dataset_by_node
from packaging.version import Version

ROOT = Path(__file__).parents[2]
ADAPTER = ROOT / "gbc_shards" / "training" / "adapter.py"
BEFORE_5_1 = Version(datasets.__version__) < Version("5.1")

# Names in `datasets.iterable_dataset`, and the parameters that they must begin with.
SIGNATURES = {
    "IterableDataset": "ex_iterable info split formatting distributed token_per_repo_id",
    "_BaseExamplesIterable": "",
    "_BaseExamplesIterable._init_state_dict": "self",
    "_BaseExamplesIterable.shuffle_data_sources": "self generator",
    "_BaseExamplesIterable.shard_data_sources": "self num_shards index contiguous",
    "_BaseExamplesIterable.reshard_data_sources": "self",
    "_BaseExamplesIterable.split_shard_indices_by_worker": "self num_shards index",
    "_maybe_share_with_torch_persistent_workers": "value",
}
SIGNATURES_BEFORE_5_1 = {
    "FormattedExamplesIterable": "ex_iterable formatting features token_per_repo_id",
    "SkipExamplesIterable._iter_arrow": "self",
    "StepExamplesIterable": "ex_iterable step offset",
    "StepExamplesIterable._iter_arrow": "self",
    "shift_ex_examples_rngs": "ex_iterable value",
}
# How to add a step, the class that it then has, and the attributes that the adapter reads.
STEPS = {
    "map": (lambda s: s.map(dict), "MappedExamplesIterable", "ex_iterable function batched batch_size"),
    "filter": (lambda s: s.filter(bool), "FilteredExamplesIterable", "ex_iterable function batched batch_size"),
    "select_columns": (lambda s: s.select_columns("n"), "SelectColumnsIterable", "ex_iterable"),
    "take": (lambda s: s.take(2), "TakeExamplesIterable", "ex_iterable n"),
    "skip": (lambda s: s.skip(2), "SkipExamplesIterable", "ex_iterable n"),
    "repeat": (lambda s: s.repeat(2), "RepeatExamplesIterable", "ex_iterable num_times"),
    "shuffle": (lambda s: s.shuffle(seed=0), "BufferShuffledExamplesIterable", "ex_iterable buffer_size generator"),
    "concatenate_datasets": (
        lambda s: datasets.concatenate_datasets([s, s]),
        "VerticallyConcatenatedMultiSourcesExamplesIterable",
        "ex_iterables",
    ),
    "interleave_datasets": (
        lambda s: datasets.interleave_datasets([s, s], [0.5, 0.5], seed=0),
        "RandomlyCyclingMultiSourcesExamplesIterable",
        "ex_iterables probabilities stopping_strategy generator",
    ),
}
OF_EVERY_STEP = "_state_dict _iter_arrow iter_arrow is_typed features num_shards"
OF_A_STREAM = "_ex_iterable _distributed _formatting _epoch _token_per_repo_id"
OF_A_BUILDER = "_prepare_split_single"


def changed(what):
    return f"datasets {datasets.__version__} changed what {ADAPTER.name} relies on: {what}"


def assert_has(thing, names):
    missing = [name for name in names.split() if not hasattr(thing, name)]
    assert not missing, changed(f"{type(thing).__name__} no longer has {', '.join(missing)}")


@pytest.fixture
def stream():
    return datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize(("name", "wanted"), (SIGNATURES | (SIGNATURES_BEFORE_5_1 if BEFORE_5_1 else {})).items())
def test_signatures(name, wanted):
    found = stock
    for part in name.split("."):
        assert hasattr(found, part), changed(f"{name} is gone")
        found = getattr(found, part)
    parameters, wanted = inspect.signature(found).parameters, wanted.split()
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    still_fits = list(parameters)[: len(wanted)] == wanted and required <= set(wanted)
    assert still_fits, changed(f"{name} takes ({', '.join(parameters)}), and took ({', '.join(wanted)})")


@pytest.mark.parametrize("method", STEPS)
def test_the_step_that_each_method_adds(stream, method):
    add, kind, attributes = STEPS[method]
    step = add(stream)._ex_iterable
    assert type(step).__name__ == kind, changed(f"`{method}` adds a {type(step).__name__}, and added a {kind}")
    assert_has(step, attributes)


def test_the_steps_that_format_tables(stream):
    formatting = stream.with_format("numpy").map(dict)._ex_iterable.ex_iterable
    kinds = [type(step).__name__ for step in (formatting, formatting.ex_iterable)]
    wanted = ["FormattedExamplesIterable", "RebatchedArrowExamplesIterable"]
    assert kinds == wanted, changed(f"a `map` is fed by {kinds}, and was fed by {wanted}")
    assert_has(formatting, OF_EVERY_STEP)


def test_the_attributes_of_a_stream(stream):
    stream = split_dataset_by_node(stream.with_format("arrow"), 0, 2)
    assert_has(stream, OF_A_STREAM)
    assert_has(stream._distributed, "rank world_size")
    assert_has(stream._formatting, "is_table")
    assert stream.num_shards == 2, changed("`num_shards` no longer counts one rank's shards")


def test_a_builder_writes_each_job_in_one_generator():
    method = getattr(datasets.ArrowBasedBuilder, OF_A_BUILDER, None)
    assert inspect.isgeneratorfunction(method), changed(f"{OF_A_BUILDER} is gone, or is no generator")


def test_a_new_stream_asks_its_steps_for_their_state():
    calls = []

    class Step(stock._BaseExamplesIterable):
        def _init_state_dict(self):
            calls.append("_init_state_dict")
            return {}

    datasets.IterableDataset(Step())
    assert calls, changed("the constructor of IterableDataset no longer calls _init_state_dict")


def test_a_step_can_say_that_it_needs_no_wait_for_its_threads():
    step = stock._BaseExamplesIterable()
    step._sleep_on_threads_shutdown = False
    if hasattr(type(step), "sleep_on_threads_shutdown"):  # which older versions do not ask
        assert getattr(step, "sleep_on_threads_shutdown", True) is False, changed("it ignores that attribute")


def private_names():
    signatures = ".".join([*SIGNATURES, *SIGNATURES_BEFORE_5_1]).split(".")
    names = {*signatures, *f"{OF_EVERY_STEP} {OF_A_STREAM} {OF_A_BUILDER} _sleep_on_threads_shutdown".split()}
    return names - {"IterableDataset", "features", "num_shards"} | {"ex_iterable", "ex_iterables"}


def names_in(file):
    """Every attribute, function and import that the file names."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        for field in ("attr", "name", "module"):
            names.update((getattr(node, field, None) or "").split("."))
    return names


def test_the_adapter_uses_no_private_name_that_is_not_checked_here():
    used = {name for name in names_in(ADAPTER) if name.startswith("_") and not name.startswith("__")}
    own = {node.name for node in ast.parse(ADAPTER.read_text(encoding="utf-8")).body if hasattr(node, "name")}
    assert used - own <= private_names()


def test_no_other_file_uses_those_names():
    files = [ROOT / "gbc_webmix.py"]
    for package in ("gbc_shards", "publish", "card"):
        files += (ROOT / package).rglob("*.py")
    private = private_names() | {"iterable_dataset", "_starting_state_dict", "_as_streaming_dataset_single"}
    assert {file for file in files if names_in(file) & private} == {ADAPTER}
