"""The kernel language's form of what an author knows from Python, NumPy or PyTorch."""

from __future__ import annotations

import ast

from tilewheel import ir, language
from tilewheel.errors import KernelError
from tilewheel.frontend.methods import METHODS

_ARRAY_LIBRARIES = ("numpy", "torch", "scipy", "jax", "cupy", "triton")

_SYNONYMS = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"amax": "max", "amin": "min", "sorted": "sort", "clamp": "clip", "expit": "sigmoid", "gammaln": "lgamma"},
}
_FORMS = {
    name: form
    for names, form in {
        "float float32": "x.to(f32)",
        "double float64": "x.to(f64)",
        "half float16": "x.to(f16)",
        "int int32": "x.to(i32)",
        "long int64": "x.to(i64)",
        "bool": "x != 0",
        "astype": "x.to(dtype)",
        "view": "x.bitcast(dtype)",
        "abs fabs absolute": "abs(x)",
        "round rint": "round(x)",
        "pow power": "x ** y",
        "square": "x * x",
        "divmod": "x // y and x % y",
        "matmul mm": "a @ b",
        "relu": "maximum(x, 0)",
        "softmax": "e = exp(x - x.max(axis)), and then e / e.sum(axis)",
        "masked_fill": "where(mask, value, x)",
        "arange": "indices(extent), or use a `tiles` variable as a value",
        "zeros zeros_like": "zeros(m, n), with the axes",
        "ones ones_like full full_like": "full(value, m, n), with the axes",
        "shape size ndim numel": "len(m) for the length of a `tiles` variable, or the Dim for that of a `:`",
        "item": "the scalar itself, or x.at(axis, index) for one element of a tile",
        "str repr format": 'an f-string, as in print(f"{x:8.3f}")',
        "isinstance type": "x.dtype == f32 to test a dtype",
        "map filter": "a comprehension",
    }.items()
    for name in names.split()
}


def own_form(name: str) -> str | None:
    """A hint for a function or an attribute of this name."""
    name = _SYNONYMS.get(name, name)
    if name in _FORMS:
        return f"write {_FORMS[name]}"
    if name in ir.REDUCTIONS or name in METHODS:
        return f"write x.{name}(axis)" + ", or join scalars with `and` and `or`" * (name in ("any", "all"))
    if name in language.ELEMENTWISE or name in ("where", "clip", "dot"):
        return f"use tilewheel's own: `from tilewheel import {name}`"
    return None


def unsupported(node: ast.AST) -> KernelError:
    text = ast.unparse(node).split("\n")[0]
    word = f"`{text.split()[0].rstrip(':')}`" if isinstance(node, ast.stmt) else f"this syntax (`{text}`)"
    hints = {
        ast.Try: "test for the case with an `if`",
        ast.Raise: "write `assert condition, message`",
        ast.With: "kernels hold no resources, so leave it out",
        ast.Match: "write `if` and `elif`",
        ast.ClassDef: "define a NamedTuple at the top of the file",
        ast.Delete: "values need no freeing, so leave it out",
        ast.Dict: "use a NamedTuple, or define the dict at the top of the file",
        ast.DictComp: "use a NamedTuple, or define the dict at the top of the file",
        ast.Set: "use a tuple",
        ast.Yield: "return a list",
        ast.Nonlocal: "return the new value",
        ast.Global: "return the new value",
        ast.Import: "import at the top of the file",
        ast.ImportFrom: "import at the top of the file",
        ast.SetComp: "use a list",
        ast.YieldFrom: "return a list",
        ast.Starred: "unpack into one name for each item",
        ast.Attribute: "values never change: make a new NamedTuple with ._replace(...)",
        ast.AnnAssign: "give it a value, such as zeros(m)",
        ast.NamedExpr: "assign in a statement of its own",
    }
    default = "a kernel has assignments, calls, `def`, `return`, `for`, `while` and `if`"
    return KernelError(f"{word} is not supported in a kernel", hint=hints.get(type(node), default))


def is_from_array_library(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _ARRAY_LIBRARIES
