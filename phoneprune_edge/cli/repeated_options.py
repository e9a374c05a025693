"""Refuse conflicting values for a single-valued option, of which click would keep the last."""

from copy import copy

import click


class SingleValueGroup(click.Group):
    """A group whose subcommands refuse a single-valued option given with two different values."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing and set(ctx.help_option_names).isdisjoint(args):
            _require_single_values(command, arguments)
        return name, command, arguments


def _require_single_values(command: click.Command, arguments: list[str]) -> None:
    options = [param for param in command.params if isinstance(param, click.Option)]
    collector = click.Command(command.name, params=list(map(_copy_as_repeatable, options)))
    context = collector.make_context(
        command.name, list(arguments), ignore_unknown_options=True, allow_extra_args=True
    )
    for option in options:
        values = list(context.params.get(option.name or "") or [])
        if not option.multiple and any(value != values[0] for value in values[1:]):
            # The values stay out of the message, since one may be an API key.
            raise click.UsageError(
                f"{'/'.join(option.opts + option.secondary_opts)} was given {len(values)} times "
                "with different values, but it takes one"
            )


def _copy_as_repeatable(option: click.Option) -> click.Option:
    """Return a copy that collects every value on the command line, and has no side effect."""
    repeatable = copy(option)
    repeatable.multiple, repeatable.required, repeatable.default = True, False, ()
    repeatable.callback = repeatable.envvar = None
    return repeatable
