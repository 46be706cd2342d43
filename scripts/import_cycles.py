"""An import-linter contract: no module imports itself through others.

The built-in `acyclic_siblings` compares whole packages. That is too coarse here, since `_distributed/` has the process
group below the optimizers and the strategies above them.
"""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoImportCycle(Contract):
    def check(self, graph, verbose):
        imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(reversed(check.metadata["cycle"])))
