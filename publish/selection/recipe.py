"""A recipe's TOML, as checked structs."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB
from gbc_shards.storage.source import Source
from publish.selection.steps import Deduplicate, Draw, DropClusters, Filter, Quotas, Rank
from publish.selection.table import SplitName
from publish.selection.vectors import Cluster, NearDuplicates

SHIPPED = Path(__file__).with_name("recipes")
AnyStep = Filter | Deduplicate | Rank | Draw | Cluster | DropClusters | NearDuplicates | Quotas
_Size = Annotated[int, Meta(ge=1)] | Annotated[float, Meta(gt=0, le=1)] | Literal["rest"]
_Splits = Annotated[dict[SplitName, _Size], Meta(min_length=1, max_length=100)]
_REMEDY = "Correct the recipe; docs/selection.md lists the settings."


class Recipe(Struct, forbid_unknown_fields=True):
    name: str
    format: Literal["gbc-webmix-recipe"] = "gbc-webmix-recipe"
    version: Literal[1] = 1
    seed: int = 0
    embedding: str = "embedding"
    steps: Annotated[list[AnyStep], Meta(max_length=200)] = []
    splits: _Splits = field(default_factory=lambda: {"train": "rest"})

    def __post_init__(self) -> None:
        if list(self.splits.values()).count("rest") > 1:
            raise ValueError('only one split can be "rest"')


def read_recipe(given: Source) -> tuple[Recipe, str]:
    """The recipe and its text. A file of that name wins over a shipped recipe."""
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
    file = Path(given).expanduser()
    try:
        file = file if file.is_file() else shipped.get(str(given).lower(), file)
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MIB + 1)
        if len(text) > MIB:
            raise GbcError(f"{given}: this is longer than a recipe's limit of 1 MiB. Give a TOML recipe.")
        if not (settings := tomllib.loads(text)):
            raise GbcError(f"{given}: the recipe is empty. {_REMEDY}")
        return msgspec.convert({"name": file.stem} | settings, Recipe), text
    except OSError as error:
        remedy = f"Give a TOML file, or one of: {', '.join(shipped)}."
        raise GbcError(f"{given}: cannot read the recipe ({error.strerror}). {remedy}") from None
    except UnicodeDecodeError:
        raise GbcError(f"{given}: this is not UTF-8 text. Save it as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise GbcError(f"{given}: {_placed(str(error), settings)}. {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise GbcError(f"{given}: this is not valid TOML: {error}. {_REMEDY}") from None


def _placed(problem: str, settings: dict[str, Any]) -> str:
    """msgspec counts steps from zero, and people know them by name."""
    if problem.endswith("`key` in `$.splits`"):
        return "a split's name must be lower-case letters, digits and _, and not `all`"
    problem, in_step, place = problem.partition(" - at `$.steps[")
    if not in_step:
        return problem
    number, _, setting = place.rstrip("`").partition("]")
    step = settings["steps"][int(number)]
    if setting == ".kind" or "`kind`" in problem:
        problem += f" (the kinds are {', '.join(kind.__struct_config__.tag for kind in get_args(AnyStep))})"
    name = f" ({step['name']!r})" if isinstance(step, dict) and "name" in step else ""
    return f"step {int(number) + 1}{name}{setting.replace('.', ', ', 1)}: {problem}"
