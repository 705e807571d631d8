"""How long do the cases take? Run: python benchmarks/cases.py diagnose|debug [NAME ...]"""

import sys
from pathlib import Path

import workbench as wb

CASES = Path(__file__).parents[1] / "tests" / "cases"

if __name__ == "__main__":
    question, *names = sys.argv[1:] or ["diagnose"]
    for path in [CASES / f"{name}.py" for name in names] or sorted(CASES.glob("*.py")):
        with wb.Workbench.from_script(path) as bench:
            found = getattr(bench, question)()
        kinds = ", ".join(f"{finding.kind} at {finding.name}" for finding in found.findings)
        print(
            f"{path.stem:<22} {found.seconds:4.0f} s  {kinds or found.message or 'nothing'}",
            flush=True,
        )
