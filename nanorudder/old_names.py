"""The first release's module names, for programs that were written against it.

The finder comes last, so any other module of the same name wins. Installed, nanorudder.pth sets it
up when Python starts, and then forgets the package, so that a checkout still imports its own copy.
`tables` is left out, since that name belongs to PyTables.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGES = {
    "nanorudder": "bpe corpus muon parallel runs show text",
    "nanorudder.bench": "figures judges maps partition speed",
    "nanorudder.research": "rudder subgoals variants",
}
MOVED = {name: f"{home}.{name}" for home, names in PACKAGES.items() for name in names.split()}
MOVED |= {"console": "nanorudder.cli", "decode": "nanorudder.cache", "products": "nanorudder.fast"}
MOVED |= {"survey": "nanorudder.report", "resampling": "nanorudder.resampling"}
MOVED |= {"push": "plan", "route": "plan", "frozen": "train"}


class OldNames:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


sys.meta_path.append(OldNames())
