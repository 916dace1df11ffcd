"""Gives one test to neighbours that no border parts, as when a loop makes pairs and the padding is even.

Their values then share a branch on a CPU, and so share their work, such as a chroma sample's.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from clflow.compiler.nest import Nest
from clflow.ir.expr import Expr
from clflow.ir.rewrite import replace
from clflow.ir.sizes import is_known
from clflow.ir.values import Within


def join_borders(nest: Nest) -> Nest:
    firsts: dict[Hashable, Within] = {}
    changes: dict[Expr, Expr] = {}
    for test in (expr for expr in nest.expressions if isinstance(expr, Within)):
        steps = [test.size, *(factor for _, factor in test.index.terms)]
        if all(map(is_known, [test.index.constant, *steps])):
            # Both borders lie on multiples of this, and the index moves by such.
            unit = math.gcd(*steps)
            first = firsts.setdefault((test.index.terms, test.size, test.index.constant // unit), test)
            if first is not test:
                changes[test] = first
    return nest.storing(replace(nest.stores, changes)) if changes else nest
