from datetime import UTC, datetime

from common.model.allocation import Claim
from services.plugin.board import Board


def test_of_claims_for_the_same_units_only_the_last_is_written():
    early, late = (datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in (1, 2))
    others = [Claim("a", ("GPU-0", "GPU-1"), early), Claim("b", ("GPU-0",), early)]
    board = Board(lambda: None)
    for claim in (Claim("a", ("GPU-0",), early), *others, Claim("a", ("GPU-0",), late)):
        board.claim(claim)
    assert board.take_claims() == [Claim("a", ("GPU-0",), late), *others]
    assert not board.has_claims
