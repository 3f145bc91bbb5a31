"""What `meshwright run` and `meshwright doctor` say."""

from rich.console import Group, RenderableType
from rich.text import Text

from meshwright.distributed.checkup import Checkup
from meshwright.distributed.launcher.supervisor import Failure
from meshwright.render.terminal import SEVERITY_STYLES, diagnostic, error_head, hanging

_LABEL_WIDTH = 22


def failure_view(failure: Failure) -> Group:
    return diagnostic(error_head(failure.cause), None, failure.details, "")


def checkup_view(checkup: Checkup) -> Group:
    parts: list[RenderableType] = []
    for title, facts in checkup.sections.items():
        if facts:
            parts += [Text(title, "bold"), *(_row(name, Text(it)) for name, it in facts.items())]
    if checkup.trials:
        parts.append(Text.assemble(("self-test", "bold"), f" ({checkup.trial_setting})"))
    for trial in checkup.trials:
        verdict = ("ok", "green") if trial.passed else ("WRONG RESULT", SEVERITY_STYLES["error"])
        parts.append(_row(trial.name, Text.assemble(verdict, f"  {trial.seconds * 1e3:.1f} ms")))
    return Group(*parts, *map(error_head, checkup.problems))


def _row(label: str, value: Text) -> RenderableType:
    return hanging(f"  {label:<{_LABEL_WIDTH}}", value)
