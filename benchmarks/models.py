"""Time whole models beside ONNX Runtime and the other installed peers, as a Markdown table."""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from networks import NETWORKS, files
from publish import publish, ratio_chart

import tvm_passes
from tvm_passes.cli import bench, compiling, output
from tvm_passes.cli.model_file import ModelFile
from tvm_passes.cli.settings import Settings
from tvm_passes.compare import peers, timing


def measure(job: compiling.Job) -> tuple[list[str], float]:
    """The cells for each engine, and the fastest peer's time divided by ours."""
    others = bench.installed_peers()
    engines = bench.engines(job, others)
    _, errors = bench.errors(job, engines)
    times = {k: t.median for k, t in timing.race(engines, job.inputs, track=output.rounds).items()}

    def cell(name: str) -> str:
        error = "" if name == peers.ONNX_RUNTIME else f" ({float(errors[name]):.0e})"
        return f"{1e3 * times[name]:.{1 + (times[name] < 0.01)}f}{error}"

    cells = [cell(n) if n in times else "" for n in (bench.OURS, peers.ONNX_RUNTIME, *others)]
    ours = times.pop(bench.OURS)
    return cells, min(times.values()) / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"ONNX files, or any of {', '.join(NETWORKS)}")
    parser.add_argument("--target", default="host")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--publish", action="store_true", help="rewrite the docs' table and chart")
    args = parser.parse_args()
    names = ["Model", "Threads", "Lead", bench.OURS, peers.ONNX_RUNTIME, *bench.installed_peers()]
    lines = [f"| {' | '.join(names)} |", "|---" + "|--:" * (len(names) - 1) + "|"]
    print(*lines, sep="\n")
    leads: dict[int, dict[str, float]] = {threads: {} for threads in args.threads}
    with tempfile.TemporaryDirectory() as folder:
        for path in files(args.models, Path(folder)):
            (job,) = compiling.prepare(ModelFile(path), Settings(target=args.target))
            job.model.save(library := Path(folder, "model.so"))
            for threads in args.threads:
                model = tvm_passes.load(library, threads)
                cells, lead = measure(replace(job, model=model, threads=threads))
                leads[threads][path.stem] = lead
                lines.append(f"| {path.stem} | {threads} | {lead:.2f} | {' | '.join(cells)} |")
                print(lines[-1], flush=True)
    for threads, each in leads.items():
        mean = statistics.geometric_mean(each.values())
        lines.append(f"| Geometric mean | {threads} | {mean:.2f} |" + " |" * (len(names) - 3))
        print(lines[-1])
    if args.publish:
        publish("models", lines)
        ratio_chart("models", leads)


if __name__ == "__main__":
    main()
