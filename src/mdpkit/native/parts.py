"""One rank's share of a model in a native file."""

from mdpkit.bellman.storage.distributed.parts import Part, even_cuts, joined
from mdpkit.model.assemble import Draft
from mdpkit.model.outline import Outline
from mdpkit.native.archive import Archive
from mdpkit.native.packing import unpack_draft, unpack_outline
from mdpkit.runtime.jit import Ints
from mdpkit.runtime.team import Team


def part_in(archive: Archive, team: Team) -> Part:
    """Of a native file. Only this rank's rows are kept in memory."""

    def job() -> tuple[Outline, Ints, Draft]:
        archive.verify(team.rank, team.size)
        outline = unpack_outline(archive)
        first_pair = archive.mapped("first_pair", "i", outline.n_states + 1)
        first = archive.mapped("first_transition", "i", outline.n_pairs + 1)
        cuts = even_cuts(first_pair, first, team.size)
        return outline, cuts, unpack_draft(archive, outline, cuts[team.rank], cuts[team.rank + 1], archive.mapped)

    return joined(*team.together(lambda: archive.explaining(job)), team, normalize=False)
