"""The modules in an `--xla_dump_to` folder, and which of them is the main one."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from meshwright.explainer.dumps.files import HOW_TO_DUMP
from meshwright.model.errors import MeshwrightError
from meshwright.model.files import unreadable
from meshwright.model.names import EVALUATION_WORDS, STEP_WORDS, words_of
from meshwright.model.spelling import did_you_mean

_FILE = re.compile(
    r"(?P<stem>(?:\d+\.)?module_(?P<number>\d+)\.(?P<name>.+?)(?:\.cl_\d+)?)\."
    r"(?P<stage>before|(?:cpu_|(?:sm_[\d.]+[a-z]?_|gfx\w+_)?gpu_)?after)_optimizations"
    r"\.(?:txt|hlo\.pb)"
)
_MOST_NAMED = 8
_BY_NAME = 10  # how far a function's name outweighs its size


@dataclass(slots=True)
class Entry:
    """One compilation. Its files' names begin with one of `stems`.

    `compiled` is None where the compiler never finished. `original` is the module as JAX gave it.
    """

    stems: list[Path]
    number: int
    function: str
    compiled: Path | None = None
    original: Path | None = None

    def beside(self, *endings: str) -> Path | None:
        """The first file of this compilation that has one of these endings."""
        files = (Path(f"{stem}{ending}") for stem in self.stems for ending in endings)
        return next((file for file in files if file.is_file()), None)

    def about_memory(self, kind: str) -> Path | None:
        file = Path(re.sub(r"\.(txt|hlo\.pb)$", "", str(self.compiled)) + f"-{kind}.txt")
        return file if file.is_file() else None


def function_of(module_name: str) -> str:
    return re.sub(r"^(jit|pmap)_", "", module_name)


def entry_for(file: Path) -> Entry:
    """A file that the user names, with whatever lies beside it from the same compilation."""
    if not (found := _FILE.fullmatch(file.name)):
        return Entry([file], 0, "", compiled=file)
    entry = next(e for e in _entries(file.parent) if file.with_name(found["stem"]) in e.stems)
    if found["stage"] != "before":
        entry.compiled = file
        return entry
    raise unoptimised(file, entry.compiled)


def unoptimised(file: Path, instead: Path | None = None) -> MeshwrightError:
    return MeshwrightError(
        f"{file} is from before XLA finished partitioning and optimising, so its collectives, "
        "copies and memory are not yet decided",
        f"name {instead.name}, or the folder"
        if instead
        else "name the file that ends in after_optimizations.txt or .hlo.pb, or its folder",
    )


def choose(folder: Path, wanted: str | None) -> tuple[Entry, tuple[str, ...]]:
    """The main module or the wanted one, and a name for each of the others, likeliest first."""
    entries = sorted(_entries(folder), key=_weight, reverse=True)
    if not entries:
        raise _nothing_in(folder)
    alike = Counter(entry.function for entry in entries)
    names = [e.function + f":{e.number}" * (alike[e.function] > 1) for e in entries]
    chosen = next((e for e in entries if wanted is None or _answers_to(e, wanted)), None)
    if chosen is None:
        fix = did_you_mean(wanted or "", names) or f"it has {_listed(names)}"
        raise MeshwrightError(f"{folder} has no module `{wanted}`", fix)
    others = [name for name, entry in zip(names, entries, strict=True) if entry is not chosen]
    if chosen.compiled is None:
        raise MeshwrightError(
            f"{folder} has `{chosen.function}` only from before optimisation, so its compile "
            "failed or had not finished",
            "dump again and let it finish"
            + (f", or choose another with --fn: {_listed(others)}" if others else ""),
        )
    return chosen, tuple(others)


def _entries(folder: Path) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for file in _contents(folder):  # a proto sorts before its text, and says more
        if (found := _FILE.fullmatch(file.name)) and file.is_file():
            blank = Entry(
                [folder / found["stem"]], int(found["number"]), function_of(found["name"])
            )
            entry = entries.setdefault(found["stem"], blank)
            if found["stage"] == "before":
                entry.original = entry.original or file
            else:
                entry.compiled = entry.compiled or file
    return _joined(sorted(entries.values(), key=lambda entry: entry.number))


def _joined(entries: list[Entry]) -> list[Entry]:
    """A TPU's compiler may number a module anew on the way, which splits its files in two."""
    whole: list[Entry] = []
    begun: dict[str, Entry] = {}
    for entry in entries:
        if entry.original is None and (first := begun.pop(entry.function, None)):
            first.stems += entry.stems
            first.number, first.compiled = entry.number, entry.compiled
            continue
        whole.append(entry)
        if entry.compiled is None:
            begun[entry.function] = entry
    return whole


def _contents(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from None


def _weight(entry: Entry) -> tuple[float, int]:
    """How likely a module is to be the main one. Of two alike, the later counts."""
    file = entry.original or entry.compiled
    size = file.stat().st_size if file else 0
    words = words_of(entry.function.replace("dynamic_update", ""))
    if "init" in words:  # random numbers unroll into a module that can dwarf the step
        return size / _BY_NAME, entry.number
    is_step = words & STEP_WORDS and not words & EVALUATION_WORDS
    return size * (_BY_NAME if is_step else 1), entry.number


def _answers_to(entry: Entry, wanted: str) -> bool:
    if number := re.fullmatch(r"(?:module_|(.*):)?(\d{1,9})", wanted):
        return int(number[2]) == entry.number and number[1] in (None, entry.function)
    return entry.function in (wanted, function_of(wanted))


def _nothing_in(folder: Path) -> MeshwrightError:
    files = _contents(folder)
    if inner := [str(each) for each in files if each.is_dir() and _entries(each)]:
        return MeshwrightError(
            f"{folder} holds dumps only in its subfolders", f"name one: {_listed(inner)}"
        )
    if any(file.name.endswith((".gz", ".zip", ".tgz", ".zst", ".xz", ".tar")) for file in files):
        return MeshwrightError(f"{folder} holds only packed files", "unpack them first")
    if any(re.match(r"(\d+\.)?module_\d+\.", file.name) for file in files):
        return MeshwrightError(
            f"{folder} is a dump, but has no optimised module as text or proto",
            "dump again with --xla_dump_hlo_as_text or --xla_dump_hlo_as_proto",
        )
    return MeshwrightError(
        f"{folder} is {'a folder with no XLA dump in it' if files else 'an empty folder'}",
        f"{HOW_TO_DUMP}. Turn JAX's compilation cache off for that run, since a cached program is "
        "not dumped. A single HLO file or a script is named by itself",
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")
