"""Time whole models beside ONNX Runtime and the other installed peers, as Markdown tables."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import avx2
import hybrids
import networks
import numpy as np
import race
from publish import Row, markdown, panel_chart, publish, published, rows_of

from tvm_passes.cli import bench, compiling
from tvm_passes.cli.model_file import ModelFile
from tvm_passes.cli.settings import Settings
from tvm_passes.compare import peers, profile, timing
from tvm_passes.deploy.profile import resolve
from tvm_passes.kernels.cpu.machine import Machine

FAMILIES = CNNS, HYBRIDS = "CNNs", "Hybrids"
INSTRUCTIONS = AVX512, AVX2 = "AVX-512", "AVX2"
GROUPS = {"cnns": tuple(networks.NETWORKS), "hybrids": hybrids.HYBRIDS}
MEAN = "Geometric mean"


def files(names: Sequence[str], folder: Path) -> Iterator[Path]:
    """A network is made only if `folder` has no file of its name."""
    for name in (each for given in names for each in GROUPS.get(given, [given])):
        if name.endswith(".onnx") or Path(name).is_file():
            yield Path(name)
        elif (path := folder / f"{name}.onnx").exists():
            yield path
        elif name in networks.NETWORKS:
            yield from networks.files([name], folder)
        else:
            hybrids.write(name, path)
            yield path


def measure(path: Path, target: str, threads: Sequence[int], setup: race.Race) -> Iterator[Row]:
    """The model is compiled once, for all the thread counts."""
    (job,) = compiling.prepare(ModelFile(path), Settings(target=target))
    share = profile.fallback_share(profile.kernel_times(job.model, job.inputs))
    job.model.save(Path(setup.folder, race.LIBRARY))
    np.savez(Path(setup.folder, race.INPUTS), *job.inputs.values())
    able, inputs = setup.peers, list(job.inputs)
    for count in threads:
        timing.wait_until_idle()
        found = race.run(replace(setup, model=str(path), inputs=inputs, peers=able, threads=count))
        able = [name for name in able if name in found]
        best = min((found[name].seconds for name in able), default=None)
        lead = f"{best / found[race.OURS].seconds:.2f}" if best else ""
        row = {"Model": path.stem, "Threads": str(count), "Lead": lead, "Fallback": f"{share:.1%}"}
        yield row | {name: cell(found.get(name)) for name in (race.OURS, *setup.peers)}


def cell(result: race.Result | None) -> str:
    if result is None:
        return ""
    error = "" if result.error is None else f" ({result.error:.0e})"
    return f"{1e3 * result.seconds:.{1 + (result.seconds < 0.01)}f}{error}"


def leads(rows: Sequence[Row]) -> dict[int, dict[str, float]]:
    """By thread count and model."""
    found: dict[int, dict[str, float]] = {}
    for row in rows:
        if row["Lead"] and row["Model"] != MEAN:
            found.setdefault(int(row["Threads"]), {})[row["Model"]] = float(row["Lead"])
    return found


def with_means(rows: Sequence[Row]) -> list[Row]:
    means = {n: statistics.geometric_mean(each.values()) for n, each in leads(rows).items()}
    last = ({"Model": MEAN, "Threads": str(n), "Lead": f"{x:.2f}"} for n, x in means.items())
    return [*(row for row in rows if row["Model"] != MEAN), *last]


def update_docs(part: str, caption: str, rows: Sequence[Row]) -> None:
    """The table keeps its other rows only if they were measured under the same caption."""
    earlier = published("models", part)
    kept = rows_of(earlier) if caption in earlier else []
    merged = {(row["Model"], row["Threads"]): row for row in (*kept, *rows)}
    publish("models", [caption, "", *markdown(with_means([*merged.values()]))], part=part)


def draw() -> None:
    panels = {
        title: {each: leads(rows_of(published("models", f"{each}, {title}"))) for each in FAMILIES}
        for title in INSTRUCTIONS
    }
    panel_chart("models", panels)


def arguments() -> argparse.Namespace:
    installed = [peers.ONNX_RUNTIME, *bench.installed_peers()]
    known = ", ".join([*GROUPS, *networks.NETWORKS, hybrids.WHISPER])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", help=f"ONNX files, models of timm, or any of {known}")
    add("--default", choices=GROUPS, default="cnns", help="the models, if none is named")
    add("--folder", type=Path, help="keep the ONNX files here, and use those that it has")
    add("--target", default="host")
    add("--avx2", action="store_true", help="hold our kernels and the peers to AVX2")
    add("--only-switches", action="store_true", help="with --avx2, leave CPUID as it is")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--rounds", type=int, default=timing.ROUNDS)
    add("--peers", nargs="+", choices=installed, default=installed)
    add("--publish", action="store_true", help="rewrite the docs' tables and chart")
    args = parser.parse_args()
    if (args.avx2 or args.publish) and (args.target != "host" or not avx2.cpu_has("avx2")):
        parser.error("--avx2 and --publish are for this machine's own CPU, which must have AVX2")
    if args.only_switches and not args.avx2:
        parser.error("--only-switches needs --avx2")
    if min(args.rounds, *args.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    return args


def main(args: argparse.Namespace, scratch: Path) -> None:
    host, target, mask = Machine.of(resolve("host")), args.target, None
    caption = f"{avx2.cpu_fact('model name')}, {host.cores} cores, {host.l2_bytes >> 10} kB of L2."
    if is_held := args.avx2 and avx2.cpu_has("avx512f"):
        target = str(avx2.write_profile(scratch))
        mask = None if args.only_switches else avx2.build_mask(scratch)
        caption += " " + avx2.described(args.peers, bool(mask))
    instructions = AVX512 if avx2.cpu_has("avx512f") and not is_held else AVX2
    setup = race.Race(str(scratch), "", (), args.peers, 1, args.rounds, is_held, mask and str(mask))
    (folder := args.folder or scratch).mkdir(parents=True, exist_ok=True)
    print(caption, end="\n\n", flush=True)
    tables: dict[str, list[Row]] = {}
    for path in files(args.models or [args.default], folder):
        rows = list(measure(path, target, args.threads, setup))
        print(*markdown(rows)[2 * bool(tables) :], sep="\n", flush=True)
        family = HYBRIDS if hybrids.is_hybrid(path) else CNNS
        tables.setdefault(family, []).extend(rows)
        # After each model, so that a run which is stopped has not been wasted.
        if args.publish:
            update_docs(f"{family}, {instructions}", caption, rows)
            draw()
    for family, rows in tables.items():
        for row in with_means(rows)[len(rows) :]:
            print(markdown([rows[0], row | {"Model": f"{MEAN}, {family}"}])[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments(), Path(temporary))
