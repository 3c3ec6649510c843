"""Which formulas keep the order of their argument's values."""

from canter.formula.expr import Expr, evaluate, leaves, walk

_RISING = frozenset({"tanh", "sigmoid", "softplus", "exp", "expm1", "erf", "normal_cdf"})


def rises(root: Expr, variable: Expr) -> bool:
    """Whether `root` is sure never to fall as `variable` rises, and to pass its NaN on."""
    while root is not variable:
        if root.op == "where":
            return _pieces_rise(root, variable)
        moving = [arg for arg in root.args if variable in walk(arg)]
        if len(moving) != 1:
            return False
        other = next((arg for arg in root.args if arg is not moving[0]), root)
        positive, first = other.op == "constant" and other.value > 0, root.args[0] is moving[0]
        keeps = {"add": True, "max": True, "min": True, "sub": first, "mul": positive}
        if not (root.op in _RISING or keeps.get(root.op, root.op == "div" and positive and first)):
            return False
        root = moving[0]
    return True


def _pieces_rise(root: Expr, variable: Expr) -> bool:
    """For one formula below a constant and another above it."""
    condition, below, above = root.args
    if condition.op not in ("lt", "le") or leaves(root) != [variable.value]:
        return False
    tested, bound = condition.args
    if tested is not variable or bound.op != "constant":
        return False
    ends = [evaluate(piece, {variable.value: bound.value}) for piece in (below, above)]
    return bool(ends[0] <= ends[1]) and rises(below, variable) and rises(above, variable)
