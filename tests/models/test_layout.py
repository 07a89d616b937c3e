import pytest

from baton_workers.models.batch import PADDING_SLOT, Phase, pack_layout


def layout(*arguments, **shape):
    packed = pack_layout(*arguments, **shape)
    assert all(section.start % 2 == 0 for section in packed.sections)
    return packed.on(packed.buffer)


def test_ragged_rows_lie_end_to_end_and_divide_into_tiles():
    ragged = layout(Phase.PREFILL, [5, 2, 9], [1, 130, 2])
    assert (ragged.starts.tolist(), ragged.first_tiles.tolist()) == ([0, 1, 131], [0, 1, 4])
    assert (ragged.tile_rows.tolist(), ragged.tile_offsets.tolist()) == ([0, 1, 1, 1, 2], [0, 0, 64, 128, 0])
    assert (ragged.token_slots[-3:].tolist(), ragged.offsets[-3:].tolist()) == ([2, 9, 9], [129, 0, 1])


def test_a_fixed_shape_is_filled_with_the_padding_slot():
    fixed = layout(Phase.VERIFY, [5, 2], [2, 1], rows=3, width=2)
    assert (fixed.slots.tolist(), fixed.counts.tolist()) == ([5, 2, PADDING_SLOT], [2, 1, 0])
    assert fixed.token_slots.tolist() == [5, 5, 2, *[PADDING_SLOT] * 3]


@pytest.mark.parametrize("counts", [[3, 1], [1, 1, 1, 1]])
def test_rows_that_do_not_fit_a_fixed_shape_are_an_error(counts):
    with pytest.raises(ValueError, match="do not fit 3 rows of 2"):
        pack_layout(Phase.VERIFY, range(len(counts)), counts, rows=3, width=2)
