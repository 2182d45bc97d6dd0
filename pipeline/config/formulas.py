"""The formulas of `input.derive`. Python's parser reads one into a tree of arithmetic; no code is ever run."""

import ast
import math
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.base.errors import UserError

MAX_LENGTH = 500
_MAX_DEPTH = 64
_MAX_POWER = 8
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_FUNCTIONS = {"sqrt": 1, "abs": 1, "min": 2, "max": 2}  # and the number of their arguments
_ALLOWED = (
    f"a formula has channels, numbers, brackets, + - * /, sqrt(a), abs(a), min(a, b), max(a, b), and powers from 1 to "
    f"{_MAX_POWER}. Put a channel's name in quotes if it is not one word"
)


class Operation(NamedTuple):
    """An operator or a function, and its arguments."""

    name: str
    arguments: tuple["Formula", ...]


Formula = float | str | Operation  # a number, a channel's name, or an operation


def parse_formula(text: str) -> Formula:
    """The tree of a formula."""
    if len(text) > MAX_LENGTH:
        raise UserError(f"a formula has {len(text):,} characters, past the limit of {MAX_LENGTH}")
    try:
        tree = ast.parse(" ".join(text.split()).replace("^", "**").replace("\N{MINUS SIGN}", "-"), mode="eval")
        formula = _convert(tree.body, 0)
    except (SyntaxError, ValueError, OverflowError, MemoryError, RecursionError):
        raise UserError(f"cannot read {text!r}: {_ALLOWED}") from None
    if not any(names_in(formula)):
        raise UserError(f"{text!r} names no channel")
    return formula


def names_in(formula: Formula) -> Iterator[str]:
    """The channels that a formula names, from left to right."""
    if isinstance(formula, str):
        yield formula
    elif isinstance(formula, Operation):
        for argument in formula.arguments:
            yield from names_in(argument)


def _convert(node: ast.expr, depth: int) -> Formula:
    def operation(name: str, *arguments: ast.expr) -> Operation:
        return Operation(name, tuple(_convert(argument, depth + 1) for argument in arguments))

    match node:
        case _ if depth > _MAX_DEPTH:
            pass
        case ast.Name(name) | ast.Constant(str(name)):
            return name
        case ast.Constant(int(number) | float(number)) if not isinstance(number, bool) and math.isfinite(number):
            return float(number)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _convert(operand, depth + 1)
        case ast.UnaryOp(ast.USub(), operand):
            return operation("*", ast.Constant(-1), operand)
        case ast.BinOp(left, ast.Pow(), ast.Constant(0.5)):
            return operation("sqrt", left)
        case ast.BinOp(left, ast.Pow(), ast.Constant(power) as right) if power in range(1, _MAX_POWER + 1):
            return operation("power", left, right)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return operation(_OPERATORS[type(operator)], left, right)
        case ast.Call(ast.Name(name), arguments, []) if _FUNCTIONS.get(name) == len(arguments):
            return operation(name, *arguments)
    raise ValueError
