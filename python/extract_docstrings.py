"""Prints the docstrings of a stub as rows of a C++ table: {"Class.method", "text"},"""

import ast
import json
import sys
from pathlib import Path


def print_rows(body: list[ast.stmt], prefix: str = "") -> None:
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
            print(f'{{"{prefix}{node.name}", {json.dumps(text)}}},')
        if isinstance(node, ast.ClassDef):
            print_rows(node.body, f"{node.name}.")


if __name__ == "__main__":
    print_rows(ast.parse(Path(sys.argv[1]).read_bytes()).body)
