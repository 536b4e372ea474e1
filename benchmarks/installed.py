"""Install cbct2ct from a wheel and from a git URL, and follow the README's demo and the tutorial in each.

python benchmarks/installed.py OUT [--first torch==2.13.0] [--way wheel|git] [--prefix "nice -n 10"]

OUT is a new folder outside the checkout. Both ways install the last commit. Any Python 3.14 can run this.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
import venv
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from manual import ROOT, check_demo, follow_tutorial

WAYS = ("wheel", "git")


def try_installed(way: str, folder: Path, first: list[str], prefix: list[str]) -> None:
    venv.create(folder / ".venv", with_pip=True)
    programs = folder / ".venv" / ("Scripts" if os.name == "nt" else "bin")
    # Nothing of the checkout, or of another environment, may be found.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CBCT2CT"))}

    def run(line: str, before: list[str] = prefix) -> tuple[str, str]:
        (program, *words), start = shlex.split(line), time.perf_counter()
        command = [*before, str(programs / program), *words]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"{line} ended with status {result.returncode}:\n{result.stderr}")
        print(f"{way:5} {time.perf_counter() - start:5.0f} s  {line}", flush=True)
        return result.stdout, result.stderr

    source = f"git+{ROOT.resolve().as_uri()}"
    if first:
        run(f"pip install {shlex.join(first)}")
    if way == "wheel":
        run(f"pip wheel --no-deps --wheel-dir dist {source}")
        source = next(folder.glob("dist/*.whl")).relative_to(folder).as_posix()
    run(f"pip install {source}")
    package = Path(run("python -c 'import cbct2ct; print(cbct2ct.__file__)'", [])[0].strip())
    assert package.is_relative_to(folder), package
    check_demo(run("cbct2ct demo")[0], folder / "cbct2ct-demo")
    follow_tutorial(run, folder)
    print(f"{way}: the demo and the tutorial give what the manual says.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--first", action="append", default=[], help="Install this before, such as a CPU's torch.")
    parser.add_argument("--way", action="append", choices=WAYS, help="Default: both.")
    parser.add_argument("--prefix", type=shlex.split, default=[], help="A command to start each long step with.")
    options = parser.parse_args()
    if (out := options.out.resolve()).is_relative_to(ROOT.resolve()) or out.exists():
        parser.error("OUT must be a new folder outside the checkout.")
    for way in options.way or WAYS:
        try_installed(way, out / way, options.first, options.prefix)


if __name__ == "__main__":
    main()
