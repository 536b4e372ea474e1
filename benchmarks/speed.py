"""Every feature, through every interface, at three sizes, beside its peer. It prints the tables of docs/speed.md.

    pip install ".[benchmarks]" && pip install --no-deps --ignore-requires-python "pymedphys>=0.41"
    python benchmarks/speed.py [FEATURE ...] [--sizes small usual large] [--work FOLDER]

With CBCT2CT_DATA set, the conversions also run on pelvis_a and pelvis_b. All of it takes about an hour on 2 cores.
"""

import argparse
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import speed_peers
from common import Cost, cost_of
from speed_features import FEATURES, GENERATED, PUBLIC

INTERFACES = ("Command", "Python", "`monai.bundle run`")
# A job that is shorter than this is run three times, and its median taken. The second is for the public cases.
SHORT_SECONDS, HEADLINE_SECONDS = 5.0, 18.0
# A peer that is longer than this is run once, and its start-up is measured on the small input.
LONG_SECONDS = 6.0


def median_cost(run: Callable[[], Cost], under_seconds: float = SHORT_SECONDS) -> Cost:
    first = run()
    costs = [first, run(), run()] if first.seconds < under_seconds else [first]
    return first._replace(seconds=statistics.median(cost.seconds for cost in costs))


def fresh(folder: Path) -> Path:
    for old in folder.glob("out.*"):
        old.unlink()
    shutil.rmtree(folder / "out", ignore_errors=True)
    return folder / "out"


def call(kind: str, name: str, folder: Path, warm_up: Path | None) -> None:
    """In a process of its own. A first call, on the small input, takes the imports out of the timed ones."""

    def run(place: Path) -> Cost:
        os.chdir(place)
        out = fresh(place)
        if kind == "peer":
            out.mkdir()
        job: Any = partial(getattr(speed_peers, name), place) if kind == "peer" else FEATURES[name].python
        start = time.perf_counter()
        result = job(out)
        seconds = time.perf_counter() - start
        return Cost(result if isinstance(result, float) else seconds, 0, str(seconds))

    if warm_up:
        run(warm_up)
    cost = median_cost(partial(run, folder)) if warm_up else run(folder)
    print(cost.seconds, cost.output)


class Bench:
    def __init__(self, work: Path) -> None:
        self.work, self.cost = work, cache(self._cost)

    def folder(self, size: str, needs: str = "") -> Path:
        from speed_inputs import write_inputs

        folder = self.work / size
        if not (folder / "batch.csv").exists():
            write_inputs(size, folder)
        if needs and not (folder / needs).exists():
            words = FEATURES[needs].command.format(out=needs).split()
            cost_of("-m", "cbct2ct", *words, folder=self.folder(size, FEATURES[needs].needs))
        return folder

    def _cost(self, name: str, size: str, interface: str) -> Cost:
        """Of a feature or a peer. A peer's command is a script that does only that."""
        from cbct2ct.store.bundles import find_bundle

        feature = FEATURES.get(name)
        folder, small = (self.folder(each, feature.needs if feature else "") for each in (size, "small"))
        if feature and interface != "Python":
            module, line = ("cbct2ct", feature.command) if interface == "Command" else ("monai.bundle", feature.bundle)
            words = [word.format(out="out", bundles=find_bundle("ct_guided").parent) for word in line.split()]
            words = words if interface == "Command" else ["run", *words]
            run_command = lambda: cost_of("-m", module, *words, folder=fresh(folder).parent)  # noqa: E731
            return median_cost(run_command, HEADLINE_SECONDS if size in PUBLIC else SHORT_SECONDS)
        script = __file__, "--call", "feature" if feature else "peer", name, folder, *[small] * (interface == "Python")

        def run() -> Cost:
            fresh(folder)
            whole = cost_of(*script)
            counted, spent = map(float, whole.output.split()[-2:])
            start_up = 0 if interface == "Python" or name.startswith("paper") else whole.seconds - spent
            return whole._replace(seconds=counted + start_up)

        return run() if interface == "Python" else median_cost(run)

    def ours_s(self, name: str, size: str, interface: str) -> float:
        from speed_inputs import BATCH_CASES

        seconds = self.cost(name, size, interface).seconds
        if name == "further-fraction":
            return (seconds - self.cost("convert", size, interface).seconds) / (BATCH_CASES - 1)
        return seconds

    def peer_s(self, name: str, size: str, interface: str) -> float:
        """The paper's network counts alone, without any start-up. Several peers start once."""
        work_s, start_ups_s = 0.0, [0.0]
        for peer in FEATURES[name].peers:
            seconds, start_up_s = self.cost(peer, size, "Command").seconds, 0.0
            if not peer.startswith("paper"):
                measured = "small" if seconds > LONG_SECONDS else size
                start_up_s = self.cost(peer, measured, "Command").seconds - self.cost(peer, measured, "Python").seconds
            work_s += seconds - start_up_s
            start_ups_s.append(start_up_s)
        return work_s + max(start_ups_s) * (interface != "Python")


def report(bench: Bench, names: list[str], sizes: list[str]) -> None:
    """A row for each feature and input, the worst ratio first. Standard error gets each as it is measured."""
    ratios, rows, lines = {}, {}, {}
    for name in names:
        feature = FEATURES[name]
        offered = [one for one, how in zip(INTERFACES, (feature.command, True, feature.bundle), strict=True) if how]
        for size in (size for size in sizes if size in feature.sizes):
            cells = dict.fromkeys(INTERFACES, "")
            for interface in offered:
                ours_s, peer_s = bench.ours_s(name, size, interface), bench.peer_s(name, size, interface)
                cells[interface] = f"{ours_s:.3g} s"
                if peer_s:
                    ratios[name, size, interface] = peer_s / ours_s
                    cells[interface] += f", {peer_s / ours_s:.1f}x"
            peak_mb = bench.cost(name, size, offered[0]).peak_mb
            rows[name, size] = bench.ours_s(name, size, "Python"), bench.ours_s(name, size, offered[0]), peak_mb
            line = f"| {name} | {size} | {' | '.join(cells.values())} | {peak_mb / 1000:.1f} GB |"
            lines[line] = min(ratios.get((name, size, interface), math.inf) for interface in offered)
            print(line, file=sys.stderr)
    print("| Feature | Input | " + " | ".join(INTERFACES) + " | Memory |\n" + "|---" * 6 + "|")
    print(*sorted(lines, key=lines.__getitem__), "", sep="\n")
    for column, what in enumerate(("Python's time", "the command's time", "memory")):
        growths = {
            (name, larger): rows[name, larger][column] / rows[name, smaller][column]
            for name in names
            for smaller, larger in (GENERATED[:2], GENERATED[1:])
            if {(name, smaller), (name, larger)} <= rows.keys()
        }
        for key in sorted(growths, key=growths.__getitem__, reverse=True)[:3]:
            print(f"At ten times the voxels, {what} grows {growths[key]:.1f} times: {', '.join(key)}")
    print(f"--help: {median_cost(partial(cost_of, '-m', 'cbct2ct', '--help')).seconds:.2f} s")


def main() -> None:
    if sys.argv[1:2] == ["--call"]:
        kind, name, folder, *warm_up = sys.argv[2:]
        return call(kind, name, Path(folder), Path(warm_up[0]) if warm_up else None)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"Default: all of {', '.join(FEATURES)}")
    sizes = [*GENERATED, *PUBLIC * ("CBCT2CT_DATA" in os.environ)]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--work", type=Path, help="Keep the inputs here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench((options.work or Path(temporary)).resolve())
        report(bench, options.features or list(FEATURES), options.sizes)


if __name__ == "__main__":
    main()
