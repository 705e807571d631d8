"""Write a script anew in an awkward but ordinary layout, which a seed chooses."""

import ast
import io
import itertools
import random
import tokenize

_EXTRAS = ('NOTE = """größe\n  # no comment\nend"""', 'print("é, (")')


def laid_out(text, seed):
    """The script also gains statements that have no effect, such as a string of several lines."""
    chance = random.Random(seed)
    writer = _Writer(chance)
    lines = [
        "#!/usr/bin/env python",
        "# -*- coding: utf-8 -*-",
        *writer.block(ast.parse(text).body, ""),
    ]
    whole = "\n".join(lines) + chance.choice(["", "\n", "\n\n"])
    return whole.replace("\n", chance.choice(["\n", "\r\n"]))


def comments_of(text):
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return sorted(token.string for token in tokens if token.type == tokenize.COMMENT)


class _Writer:
    def __init__(self, chance):
        self._chance = chance
        self._step = chance.choice(["  ", "    ", "\t"])
        self._numbers = itertools.count()

    def _sometimes(self, share=0.25):
        return self._chance.random() < share

    def _comment(self):
        return f"# ü, ) {next(self._numbers)}."

    def block(self, statements, margin):
        lines = []
        can_join = False
        for statement in statements:
            if hasattr(statement, "body"):
                lines += self._compound(statement, margin)
                can_join = False
                continue
            codes = [self._simple(statement)]
            if self._sometimes(0.15):
                codes.append(self._chance.choice(_EXTRAS))
            for code in codes:
                if can_join and self._sometimes():
                    lines[-1] += f"; {code}"
                    continue
                if self._sometimes():
                    lines.append(self._chance.choice(["", margin]) + self._comment())
                lines.append(margin + code)
                can_join = not self._sometimes()
                if not can_join:
                    lines[-1] += f"  {self._comment()}"
        return lines

    def _compound(self, statement, margin):
        if isinstance(statement, ast.Try) or getattr(statement, "orelse", None):
            return [
                margin + line
                for line in ast.unparse(statement).replace("    ", self._step).splitlines()
            ]
        empty = type(statement)(**{**vars(statement), "body": [ast.Pass()]})
        header = [margin + line for line in ast.unparse(empty).strip().splitlines()[:-1]]
        if self._sometimes(0.6) and not any(hasattr(inner, "body") for inner in statement.body):
            return [*header[:-1], f"{header[-1]} {'; '.join(map(self._simple, statement.body))}"]
        return header + self.block(statement.body, margin + self._step)

    def _simple(self, statement):
        code = ast.unparse(statement)
        if (
            any(isinstance(node, ast.JoinedStr) for node in ast.walk(statement))
            or not code.isascii()
            or "\n" in code
        ):
            return code
        insertions = []
        for node in ast.walk(ast.parse(code)):
            insertions += self._insertions(node)
        for at, _, text in sorted(insertions, reverse=True):
            code = code[:at] + text + code[at:]
        return code

    def _break(self):
        return (
            self._chance.choice(["", f"  {self._comment()}"])
            + "\n"
            + self._chance.choice(["", " ", "\t\t"])
        )

    def _insertions(self, node):
        """Each is a column, its order among those at that column, and a text."""
        if isinstance(node, ast.Assign) and self._sometimes(0.15):
            yield node.value.col_offset, 0, "\\\n  "
        if not isinstance(node, ast.Call):
            return
        if (
            isinstance(node.func, ast.Attribute)
            and isinstance(node.func.value, ast.Call)
            and self._sometimes()
        ):
            yield node.func.end_col_offset - len(node.func.attr) - 1, 9, " \\\n    "
        arguments = [*node.args, *node.keywords]
        if not arguments or isinstance(arguments[0], ast.GeneratorExp):
            return
        for argument in arguments:
            if self._sometimes():
                yield argument.col_offset, 1, self._break()
        last = getattr(arguments[-1], "value", None) if node.keywords else arguments[-1]
        if not isinstance(last, ast.Starred) and self._sometimes():
            yield last.col_offset, 2, "("
            yield last.end_col_offset, 3, f"  {self._comment()}\n)"
        if self._sometimes():
            yield node.end_col_offset - 1, 4, ","
        if self._sometimes():
            yield node.end_col_offset - 1, 5, self._break()
