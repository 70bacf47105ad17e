"""Run the examples of the README and of each page: python docs/run_examples.py [--images]

A page's Python blocks run as one script, in an empty directory. A block that begins with a
comment such as ``# train.py`` is saved under that name instead, for the ``torchrun`` command.
With --images, the plots that the examples save replace those in docs/images.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parent
ENVIRONMENT = os.environ | {"MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}


def run_page(page):
    text, script = page.read_text(), []
    with tempfile.TemporaryDirectory() as directory:
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if name := re.match(r"# (\w+\.py)\n", block):
                Path(directory, name[1]).write_text(block)
            else:
                script.append(block)
        Path(directory, "page.py").write_text("\n".join(script))
        torchrun_args = re.findall(r"^torchrun (--standalone .*)", text, re.MULTILINE)
        for command in ["page.py", *(f"-m torch.distributed.run {args}" for args in torchrun_args)]:
            arguments = [sys.executable, *shlex.split(command)]
            subprocess.run(
                arguments, cwd=directory, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL
            )
        for image in Path(directory).glob("*.png") if "--images" in sys.argv else []:
            shutil.copy(image, DOCS_DIRECTORY / "images")
    print("ran", page.name)


if __name__ == "__main__":
    pages = [DOCS_DIRECTORY.parent / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_page, pages))
