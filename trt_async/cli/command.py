"""What the parsers of all the commands have in common."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from trt_async.errors import InvalidInput

PREFIX = "TRT_ASYNC"


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # One sentence in the help says more than a variable's name, cut short, beside each option.
        self.epilog = (
            f"Any option may be given in the environment: --some-option is "
            f"{PREFIX}_{str(self.name).upper()}_SOME_OPTION."
        )
        for parameter in self.params:
            if isinstance(parameter, TyperOption):
                parameter.show_envvar = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Click keeps the last value of a flag that takes only one. Refuse two that differ."""
        # A first pass, in which every option collects all of its values.
        parameters = [copy.copy(each) for each in self.params]
        single = [p for p in parameters if isinstance(p, TyperOption) and not p.multiple]
        for option in single:
            option.multiple = True
        given, _, _ = (
            TyperCommand(self.name, params=parameters).make_parser(ctx).parse_args([*args])
        )
        for option in single:
            values = given.get(str(option.name))
            if isinstance(values, list) and len(set(values)) > 1:
                names = [*option.opts, *option.secondary_opts]
                if option.is_flag:
                    raise InvalidInput(f"{' cannot go with '.join(names)}. Keep one.")
                raise InvalidInput(f"{' or '.join(names)} is given twice, and differs. Keep one.")
        return super().parse_args(ctx, args)
