"""A solved game in words and tables, for both the terminal and the page."""

from collections.abc import Iterator, Mapping, Sequence
from math import floor, log10
from typing import TYPE_CHECKING, Any

import numpy as np

from ..simulator.game import GameResult, PayoffTable, Solution
from ..simulator.game.solutions import Mix, played
from . import threat
from .tables import MISSING, Table, counted, listed

if TYPE_CHECKING:
    from ..simulator.studies import Preview

_MOST_NAMED = 5
_MOST_EQUILIBRIA = 8
_MOST_ROWS, _MOST_COLUMNS = 30, 8


def for_terminal(result: "GameResult | PayoffTable | Preview") -> Iterator[str | Table]:
    if isinstance(result, GameResult):
        yield conclusion(result)
        if (table := payoff_table(result)).rows:
            yield table
        yield from (payoff_note(result), solution_table(result), *findings(result))
    elif isinstance(result, PayoffTable):
        yield f"The table is in order: {_size(result)}."
    else:
        from . import study_text

        yield from study_text.for_terminal(result)


def conclusion(result: GameResult) -> str:
    first, number = result.equilibria[0], Numbers(result.table)
    if number.is_large(first.regret):
        opening = f"No equilibrium was found. In the nearest play, of regret {first.regret:.2g},"
    elif len({number(each.defender_payoff) for each in result.equilibria}) > 1:
        opening = f"In the worst for the defender of {len(result.equilibria)} equilibria,"
    else:
        opening = "In equilibrium,"
    attackers = "each rival plays" if result.table.rivals > 1 else "the attackers play"
    attack = (
        f"the rivals play {_attack(first)}"
        if first.lineup
        else f"{attackers} {_mix(first.attacker)}"
    )
    useless = f", though {share(first.faulty)} of its models are of no use" if first.faulty else ""
    return (
        f"{opening} the defender plays {_mix(first.defender)} and earns "
        f"{number(first.defender_payoff)}{useless}; {attack}, which earns an attacker "
        f"{number(first.attacker_payoff)}."
    )


def findings(result: GameResult) -> list[str]:
    """What else the solutions say, and how far to trust them."""
    parts = (_sureness, _coverage, _commitment, _rivalry, _dominance, _dynamics)
    # Only the equilibrium of a double oracle holds for the whole game.
    return [text for part in parts[: 2 if result.search else None] if (text := part(result))]


def solution_table(result: GameResult) -> Table:
    number, several = Numbers(result.table), len(result.equilibria) > 1
    named: dict[str, Solution | None] = {
        f"Equilibrium {place}" if several else "Equilibrium": each
        for place, each in enumerate(result.equilibria[:_MOST_EQUILIBRIA], start=1)
    }
    if not result.search:
        named |= {"Maximin": result.maximin, "Stackelberg": result.stackelberg}
        named["Replicator"] = result.dynamics.outcome

    def row(name: str, each: Solution) -> list[str]:
        sure = each.confidence
        return [
            name,
            _attack(each),
            _mix(each.defender) + " †" * bool(each.faulty),
            number(each.attacker_payoff),
            number(each.defender_payoff),
            f"{each.regret:.1e}" if 0 < each.regret < number.least else number(each.regret),
            share(sure.stability) if sure and sure.stability is not None else MISSING,
        ]

    headers = ["Solution", "Attackers", "Defender", "Attacker earns", "Defender earns", "Regret"]
    rows = [row(name, each) for name, each in named.items() if each]
    return Table([*headers, "Recurs"], rows).without_empty_columns()


def payoff_table(result: GameResult) -> Table:
    """It has no rows if it would be too large to read."""
    table, number = result.table, Numbers(result.table)

    def cell(lineup: Sequence[str], defender: str) -> str:
        cells = table.at(lineup, defender)
        earned = (np.mean([c.attacker_payoffs[s] for c in cells]) for s in dict.fromkeys(lineup))
        kept = number(np.mean([each.defender_payoff for each in cells]))
        return f"{', '.join(map(number, earned))} / {kept}" + " †" * any(c.fault for c in cells)

    fits = len(table.lineups) <= _MOST_ROWS and len(table.defenders) <= _MOST_COLUMNS
    rows = [
        [attack, *(cell(lineup, defender) for defender in table.defenders)]
        for attack, lineup in zip(table.attacks, table.lineups, strict=True)
        if fits
    ]
    return Table(["Attackers", *table.defenders], rows)


def payoff_note(result: GameResult) -> str:
    table = result.table
    whose = "each strategy's payoff in the lineup" if table.rivals > 1 else "an attacker's payoff"
    note = f"A cell is {whose} / the defender's" + ", as means" * (len(table.seeds) > 1) + "."
    if not payoff_table(result).rows:
        note = "The payoffs are in payoffs.csv."
    if faults := sorted({cell.fault for cell in table.cells if cell.fault}):
        note += f" † includes models that were of no use ({', '.join(faults)})"
        note += ", which earn neither side anything." if result.utility else "."
    return f"{_size(table)}. {note}"


def dominated_table(result: GameResult) -> Table:
    number = Numbers(result.table)
    rows = [
        [
            each.side.capitalize(),
            each.strategy,
            _mix(each.by),
            "strictly" if each.strictly else "weakly",
            number(each.margin),
            str(each.round),
            MISSING if each.stability is None else share(each.stability),
        ]
        for each in result.dominated
    ]
    headers = ["Side", "Strategy", "Dominated by", "How", "By at least", "Round", "Recurs"]
    return Table(headers, rows).without_empty_columns()


def response_table(result: GameResult) -> Table:
    replies = result.best_responses
    rows = [
        [side, against, " or ".join(best) or "no one lineup"]
        for side, each in (("Attackers", replies.attacker), ("Defender", replies.defender))
        for against, best in each.items()
    ]
    return Table(["Side", "Against", "Best response"], rows)


def strategy_table(result: GameResult) -> Table:
    """Each strategy's changes to the base scenario."""
    settings = result.settings or {"attacker": {}, "defender": {}}
    groups = settings["attacker"].items()
    rows = [["Attacker", name, "; and ".join(map(_changes, each))] for name, each in groups]
    rows += [["Defender", name, _changes(each)] for name, each in settings["defender"].items()]
    return Table(["Side", "Strategy", "Changes to the base"], rows)


def utility_table(result: GameResult) -> Table:
    weights = dict(result.utility or ())
    return Table(["Weight", "Value"], [[key, f"{each:g}"] for key, each in weights.items() if each])


def threat_model(result: GameResult) -> list[str]:
    rivals = result.table.rivals
    sides = (
        f"{rivals} rival attackers each choose a strategy, and each is paid for its own attack."
        if rivals > 1
        else "The attackers choose one strategy together, and share what it earns."
    )
    source = "The payoffs were given in a table, and not measured by Backfire."
    if result.settings:
        base = result.settings["base"]
        source = (
            f"Each cell is a run on {threat.source(base)}, by default with "
            f"{base['model']['kind']} under the {base['protocol']['kind']} protocol."
        )
    knowledge = (
        "Each side knows the table, and not the other's choice. Only the listed strategies are "
        "considered, so an attack or a defense that is not among them may change the answer."
    )
    return [sides, source, knowledge]


def _sureness(result: GameResult) -> str:
    if not (sure := result.equilibria[0].confidence):
        return "With one seed, nothing says how sure this is." if result.utility else ""
    number, seeds = Numbers(result.table), len(result.table.seeds)
    return (
        f"When the {seeds} seeds are drawn again, an equilibrium on the same strategies recurs "
        f"{share(sure.stability or 0)} of the time. In 95% of draws this one earns the defender "
        f"{' to '.join(map(number, sure.defender_payoff))}, and its regret is at most "
        f"{number(sure.regret)}." + " So few seeds understate the doubt." * (seeds < 5)
    )


def _coverage(result: GameResult) -> str:
    if search := result.search:
        return (
            f"The double oracle measured {search.measured:,} of {search.cells:,} cells. The "
            "equilibrium holds against every strategy, and there may be others. The table shows "
            "only the strategies that it tried."
        )
    count = len(result.equilibria)
    more = f"game.json lists {count} equilibria. " * (count > _MOST_EQUILIBRIA)
    if result.complete:
        return more.strip() or "There is no other equilibrium." * (count == 1)
    same = result.zero_sum and result.table.rivals == 1
    worth = ", but in a zero-sum game all are worth the same" if same else ""
    return f"{more}There may be other equilibria{worth}."


def _commitment(result: GameResult) -> str:
    number, safe, announced = Numbers(result.table), result.maximin, result.stackelberg
    text = (
        f"Whatever the attackers do, the defender earns at least {number(safe.defender_payoff)} "
        f"by playing {_mix(safe.defender)}."
    )
    if not announced:
        return text
    if not number.is_large(announced.defender_payoff - result.equilibria[0].defender_payoff):
        return f"{text} Announcing its choice first gains it nothing."
    return (
        f"{text} By announcing {_mix(announced.defender)} it can earn "
        f"{number(announced.defender_payoff)}, as {_attack(announced)} is then a best reply."
    )


def _rivalry(result: GameResult) -> str:
    if not (rivalry := result.rivalry):
        return ""
    number, allied = Numbers(result.table), rivalry.coalition
    span = f" ({' to '.join(map(number, rivalry.interval))})" if rivalry.interval else ""
    return (
        f"Rivalry costs an attacker {number(rivalry.cost)}{span}: a coalition would play "
        f"{_mix(allied.attacker)} against {_mix(allied.defender)}, and earn "
        f"{number(allied.attacker_payoff)} each."
    )


def _dominance(result: GameResult) -> str:
    gone = [each for each in result.dominated if each.strictly]
    parts = [
        f"the {whose} {listed(names, _MOST_NAMED)}"
        for side, whose in (("attacker", "attackers'"), ("defender", "defender's"))
        if (names := [each.strategy for each in gone if each.side == side])
    ]
    return f"Dominance rules out {'; and '.join(parts)}." if parts else ""


def _dynamics(result: GameResult) -> str:
    cycles = [sink for sink in result.sinks or () if len(sink) > 1]
    cycling = f"Best responses go round among {len(cycles[0])} cells. " if cycles else ""
    ending = "settle" if result.dynamics.settled else "do not settle; their mean over time is shown"
    return f"{cycling}Replicator dynamics from even mixes {ending}."


class Numbers:
    """Payoffs to three places, or to as many as the table's spread needs."""

    def __init__(self, table: PayoffTable) -> None:
        means = table.means
        spreads = [spread for side in (means.attacker, means.defender) if (spread := np.ptp(side))]
        self._places = min(12, max(3, 2 - floor(log10(min(spreads, default=1)))))
        self.least = 10**-self._places / 2

    def __call__(self, amount: float | np.floating) -> str:
        return f"{amount:z.{self._places}f}"

    def is_large(self, amount: float) -> bool:
        return amount >= self.least


def _size(table: PayoffTable) -> str:
    rivals = f" for each of {table.rivals} rivals" * (table.rivals > 1)
    return (
        f"{counted(len(table.attackers), 'attack')}{rivals}, "
        f"{counted(len(table.defenders), 'defense')} and {counted(len(table.seeds), 'seed')}"
    )


def _attack(solution: Solution) -> str:
    return " + ".join(solution.lineup) if solution.lineup else _mix(solution.attacker)


def _mix(mix: Mix) -> str:
    # Dynamics bring a share ever nearer to 0, and never to it.
    used = {name: chance for name, chance in played(mix).items() if chance >= 1e-4}
    if len(used) == 1:
        return next(iter(used))
    return listed([f"{name} ({share(chance)})" for name, chance in used.items()], _MOST_NAMED)


def share(chance: float) -> str:
    return f"{chance:.0%}" if 0.005 < chance < 0.995 or chance in (0, 1) else f"{chance:.2%}"


def _changes(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{path} = {value}" for path, value in changes.items()) or "none"
