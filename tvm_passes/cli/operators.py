"""For `explain`: the operators that `compile` would refuse, and those that get the fallback."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir
from tvm.target import Target

from ..errors import Error
from ..fold.plan import Options
from ..kernels.kernel import KernelCall
from ..onnx.program import check_outputs
from ..onnx.survey import Operator, Survey, survey
from ..request import kernel_calls
from ..signature import Signature
from . import inputs, output

_WHOLE_MODEL = Operator("", "")
_NAMES_SHOWN = 3


@dataclass
class Findings:
    refused: dict[Operator, str]
    fallbacks: list[tuple[Operator, str]] | None = None
    """Each with the name of its kernel. None if they could not be found."""
    undetermined: list[str] = field(default_factory=list)
    """What the lists may lack, and why."""

    def to_dict(self) -> dict[str, Any]:
        fallbacks = [asdict(x) | {"kernel": kernel} for x, kernel in self.fallbacks or ()]
        return {
            "refused": [asdict(x) | {"reason": reason} for x, reason in self.refused.items()],
            "fallbacks": None if self.fallbacks is None else fallbacks,
            "undetermined": self.undetermined,
        }

    def show(self) -> None:
        if self.refused:
            rows = ((x.name or "(the model)", x.op_type, why) for x, why in self.refused.items())
            output.table(("Refused", "Operator", "Why"), rows)
        if self.fallbacks:
            rows = ((x.name, x.op_type, kernel) for x, kernel in self.fallbacks)
            output.table(("Fallback", "Operator", "Kernel"), rows)
        slow = "not known" if self.fallbacks is None else len({x for x, _ in self.fallbacks})
        output.say(f"Operators refused: {len(self.refused)}. With the fallback: {slow}.")
        for text in self.undetermined:
            output.say(f"note: {text}")


def examine(
    model: ir.Model,
    signature: Signature,
    options: Options,
    target: Target,
    threads: int | None,
    is_from_torch: bool,
) -> Findings:
    """By importing the model, which changes it, and running the passes. No code is generated."""
    found = Survey()
    findings = Findings(found.refused)
    notes = findings.undetermined
    if not signature.is_fixed and signature.with_rows(1).is_fixed:
        signature = signature.with_rows(1)
        notes.append(
            "the first axis is open, so the operators were examined for "
            f"{inputs.shown(signature)}; pass --input-shape for another size"
        )
    try:
        signature.require_fixed("without them the fallbacks and some refusals cannot be found")
    except Error as error:
        notes.append(str(error))
    try:
        survey(model, signature, options, found)
        if found.module is not None:
            if is_from_torch and not found.refused:
                check_outputs(model.graph, found.module["main"].ret_ty)
            # The warning about symbolic shapes is about operators that are listed.
            with warnings.catch_warnings(action="ignore"):
                findings.fallbacks = _fallbacks(kernel_calls(found.module, target, threads), found)
    except Error as error:
        if found.refused:
            notes.append(f"the other operators could not be examined: {error}")
        else:
            found.refused[_WHOLE_MODEL] = str(error)
    if skipped := [repr(x.name) for x in dict.fromkeys(found.skipped)]:
        more = f" and {len(skipped) - _NAMES_SHOWN} more" * (len(skipped) > _NAMES_SHOWN)
        notes.append(
            f"{', '.join(skipped[:_NAMES_SHOWN])}{more} could not be examined, since what a "
            "refused operator gives them is not known"
        )
    return findings


def _fallbacks(calls: Sequence[KernelCall], found: Survey) -> list[tuple[Operator, str]]:
    """A kernel that only copies an input or a constant to an output belongs to no node."""
    rows = (
        (operator, call.kernel)
        for call in calls
        if call.is_fallback
        for operator in [found.operators[x] for x in call.layers if x in found.operators]
        or [Operator(", ".join(call.layers), "")]
    )
    return list(dict.fromkeys(rows))
