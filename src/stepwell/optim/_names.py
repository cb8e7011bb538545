"""Matches saved parameters with an optimizer's own by name, where both have the same names."""

from __future__ import annotations

import re

from stepwell.optim._rates import Group

_WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")  # what DDP and torch.compile put in


def in_own_order(saved: list[Group], own: list[Group]) -> list[Group]:
    """The saved groups, each with its parameters in the order of the optimizer's.

    Without names, or with others, parameters go by position, as in torch.
    """
    theirs, ours = ([_names(group) for group in groups] for groups in (saved, own))
    all_theirs, all_ours = (sorted(n for names in each for n in names) for each in (theirs, ours))
    is_named = len(all_ours) == sum(len(group["params"]) for group in own)
    if theirs == ours or all_theirs != all_ours or not is_named:
        return saved
    ordered = []
    for index, (group, before, now) in enumerate(zip(saved, theirs, ours, strict=True)):
        if moved := [name for name in before if name not in now]:
            home = next(at for at, names in enumerate(ours) if moved[0] in names)
            raise ValueError(
                f"The parameter {moved[0]!r} was saved in group {index}, but is now in group "
                f"{home}. Make the groups as they were."
            )
        if before != now:
            numbers = dict(zip(before, group["params"], strict=True))
            if len(numbers) < len(before):
                raise ValueError(
                    f"The parameters of group {index} were saved in another order, and some have "
                    "the same name. Give them in the saved order."
                )
            names = list(own[index]["param_names"])
            group = {**group, "params": [numbers[name] for name in now], "param_names": names}
        ordered.append(group)
    return ordered


def _names(group: Group) -> list[str]:
    names = group.get("param_names", ())
    fits = len(names) == len(group["params"])
    return [_WRAPPERS.sub("", str(name)) for name in names] if fits else []
