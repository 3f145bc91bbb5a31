"""Every analysis of a compiled program, gathered into a report."""

from meshwright.explainer import donation, lines, memory
from meshwright.explainer.answer import plain_answer
from meshwright.explainer.collectives import find_exchanges
from meshwright.explainer.context import Context
from meshwright.explainer.copies import find_copies
from meshwright.explainer.findings import copying, crowding, donations
from meshwright.explainer.findings.exchanges import exchange_findings
from meshwright.explainer.placement import placed_arrays
from meshwright.explainer.report import Report
from meshwright.hlo.flops import matrix_flops
from meshwright.model.finding import ranked


def report_on(
    cx: Context, target: str, compiler: str, target_size: int, *,
    peak_bytes: int | None = None, out_of_memory: bool = False,
) -> Report:  # fmt: skip
    """`peak_bytes` and `out_of_memory` are the compiler's own word, where it gave one."""
    reserved = cx.reserved_bytes
    fits = None if cx.capacity is None or reserved is None else reserved <= cx.capacity
    if out_of_memory:
        fits = False
    exchanges = find_exchanges(cx)
    copied = find_copies(cx, exchanges)
    copies = tuple(one.copy for one in copied)
    outputs, lost = donation.outputs(cx), donation.unused_donations(cx)
    fates, constants = lines.find_fates(cx), lines.find_constants(cx)
    held = memory.held_at_peak(cx, exchanges)
    findings = [
        *([crowding.out_of_memory(cx, held, target)] if fits is False else []),
        *copying.copy_findings(cx, copied),
        *donations.lost_donations(lost),
        *donations.inner_donations(cx),
        *donations.missing_donations(cx, fits),
        *donations.large_constants(constants),
        *exchange_findings(cx, exchanges),
        *crowding.replicated(cx, held),
        *crowding.idle_devices(cx, target, target_size),
    ]
    return Report(
        function=cx.name,
        target=target,
        compiler=compiler,
        mesh=cx.meshes[0] if cx.meshes else {},
        answer=plain_answer(cx, outputs, copies, fates),
        outputs=outputs,
        unused_donations=lost,
        copies=copies,
        constants=constants,
        lines=lines.find_lines(cx, fates),
        collectives=tuple(exchange.collective for exchange in exchanges),
        flops=matrix_flops(cx.graph),
        peak_bytes=peak_bytes or reserved,
        fits=fits,
        memory=memory.summarise(cx, held) if cx.buffers.pools else None,
        findings=ranked(findings),
        arrays=placed_arrays(cx) if cx.whole_shapes else (),
    )
