"""Fails if any modules import each other in a circle, also within functions. Types are exempt."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("peerlane", exclude_type_checking_imports=True, cache_dir=None)
# An import of the extension module looks like one of the package, which imports all others.
imports = {
    each: graph.find_modules_directly_imported_by(each) - {"peerlane"} for each in graph.modules
}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"These import each other: {' <- '.join(error.args[1])}")
