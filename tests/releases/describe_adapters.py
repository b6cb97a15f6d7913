"""Prints, as JSON, each of an engine's targets: what it serves, and names that its glue lacks."""

import builtins
import json
import os
import symtable
import sys

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def undefined_in(text):
    tables = [top := symtable.symtable(text, "glue", "exec")]
    for table in tables:  # it grows
        tables += table.get_children()
    read = {s.get_name() for table in tables for s in table.get_symbols() if s.is_global()}
    return sorted(
        read - {s.get_name() for s in top.get_symbols() if s.is_local()} - {*vars(builtins)}
    )


def main(engine):
    from pytest_dsv4.contracts.kernel import find_kernel
    from pytest_dsv4.harness.process import loading
    from pytest_dsv4.scripts.glue import Glue

    found = {}
    for target in loading.discover(f"pytest_dsv4.adapters.{engine}"):
        about = found.setdefault(target.name, {"serves": [], "undefined": []})
        about["serves"].append(target.keywords.serves)
        if find_kernel(target.contract) and "<locals>" not in target.code:
            glue = Glue(loading.code_of(target), absent=())
            lines = (*glue.imports, *(line for lines in glue.definitions for line in lines))
            about["undefined"] += undefined_in("\n".join(lines))
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
