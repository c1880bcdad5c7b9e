"""Has Make build Ferry and install it into the wheel's package. BUILD and BACKENDS in the environment reach Make."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("bin", "include", "lib/ferry", "lib/cmake")


class MakeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("Ferry has no editable install, since its package holds what Make builds")
        self.scratch = tempfile.TemporaryDirectory()
        prefix = Path(self.scratch.name)
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        subprocess.run(["make", "-s", jobs, "install", f"PREFIX={prefix}"], cwd=self.root, check=True)

        # A wheel cannot hold links, and would store each library twice. The linker takes a script as well.
        for link in [path for path in prefix.glob("lib/**/*.so") if path.is_symlink()]:
            target = link.readlink()
            link.unlink()
            link.write_text(f"INPUT({target})\n")
        subprocess.run(
            ["strip", "--strip-unneeded", *prefix.glob("bin/*"), *prefix.glob("lib/**/*.so.*")], check=True
        )

        for path in [*(prefix / folder for folder in FOLDERS), *prefix.glob("lib/libferry.*")]:
            build_data["force_include"][str(path)] = f"ferry/{path.relative_to(prefix)}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
