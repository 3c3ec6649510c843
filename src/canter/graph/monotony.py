"""Which formulas keep the order of their argument's values."""

from canter.formula.expr import Expr, walk

_RISING = frozenset({"tanh", "sigmoid", "softplus", "exp", "expm1", "erf", "normal_cdf"})


def rises(root: Expr, variable: Expr) -> bool:
    """Whether `root` is sure never to fall as `variable` rises, and to pass its NaN on."""
    while root is not variable:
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
