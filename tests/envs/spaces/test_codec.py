import numpy as np
import pytest
from gymnasium import spaces

from rlpipe import UsageError
from rlpipe.compute.tensors import CPU, network_input, to_tensors
from rlpipe.envs.spaces.actions import ActionCodec
from rlpipe.envs.spaces.observations import observation_codec
from rlpipe.envs.spaces.records import unpack


def test_discrete_spaces_count_from_their_start():
    space = spaces.Discrete(3, start=-1)
    assert observation_codec(space).encode(np.array([1, -1])).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert ActionCodec(space).decode(np.array([0, 2])).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [((6, 8, 3), np.uint8, (0, 3, 1, 2)), ((4, 6, 8), np.uint8, (0, 1, 2, 3)), ((6, 8, 3), np.float32, (0, 3, 1, 2))],
)
def test_images_are_turned_channels_first(shape, dtype, axes):
    codec = observation_codec(spaces.Box(0, 255, shape, dtype))
    raw = np.random.default_rng(0).integers(256, size=(2, *shape)).astype(dtype)
    np.testing.assert_array_equal(codec.encode(raw), raw.transpose(axes), strict=True)
    assert codec.shape == raw.transpose(axes).shape[1:]


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((8, 8, 12), "auto", (12, 8, 8)),
        ((8, 8, 111), "auto", (111, 8, 8)),
        ((111, 8, 8), "auto", (111, 8, 8)),
        ((6, 7, 17), "last", (17, 6, 7)),
        ((17, 6, 7), "first", (17, 6, 7)),
        ((8, 8, 12), "shorter", (8, 8, 12)),
    ],
)
def test_a_board_may_have_more_planes_than_rows(shape, axis, expected):
    codec = observation_codec(spaces.Dict(board=spaces.Box(0, 1, shape)), axis)
    raw = np.random.default_rng(0).random((2, *shape))
    assert codec.shape == (expected,)
    assert np.array_equal(codec.encode({"0": raw}).board, raw if shape == expected else np.moveaxis(raw, -1, 1))


def test_a_rollout_of_uint8_matrices_is_not_taken_for_images():
    encoded = observation_codec(spaces.Box(0, 255, (2, 3), np.uint8)).encode(np.full((4, 2, 3), 255, np.uint8))
    assert network_input(to_tensors(encoded[None], CPU)).unique().tolist() == [255]


def test_a_scalar_observation_becomes_a_vector():
    assert observation_codec(spaces.Box(0, 9, ())).encode(np.array([1.0, 2])).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 5, (1,)), [0, 0, 3.75, 5]),
        (spaces.Box(0, np.inf, (1,)), [0, 0, 0.5, 3]),
        (spaces.Box(-np.inf, np.inf, (1,)), [-3, -1, 0.5, 3]),
        (spaces.Box(np.finfo("f").min, np.finfo("f").max, (1,)), [-3, -1, 0.5, 3]),
        (spaces.Box(0, 5, (1, 1), np.int32), [0, 0, 4, 5]),
        (spaces.Box(2, 4, ()), [2, 2, 3.5, 4]),
    ],
)
def test_continuous_actions_are_stretched_between_two_bounds_and_always_legal(space, expected):
    actions = ActionCodec(space).decode(np.float32([[-3], [-1], [0.5], [3]]))
    assert actions.ravel().tolist() == expected
    assert (actions.shape, actions.dtype) == ((4, *space.shape), space.dtype)


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2), spaces.Box(2, 4, (1,))])
def test_random_actions_cover_the_space(space):
    codec = ActionCodec(space)
    actions = codec.decode(codec.sample(5000, np.random.default_rng(0)))
    assert [actions.min(), actions.mean(), actions.max()] == pytest.approx([2, 3, 4], abs=0.05)


@pytest.mark.parametrize("codec", [observation_codec, ActionCodec])
def test_an_unsupported_space_is_refused(codec):
    with pytest.raises(UsageError, match="wrap the env"):
        codec(spaces.Text(5))


@pytest.mark.parametrize("codec", [observation_codec, ActionCodec])
def test_an_unsupported_part_is_refused_by_name(codec):
    with pytest.raises(UsageError, match=r"in Sequence\(Discrete\(2\)"):
        codec(spaces.Dict(fine=spaces.Discrete(2), odd=spaces.Tuple([spaces.Sequence(spaces.Discrete(2))])))


def test_a_stack_of_colour_frames_becomes_one_image():
    raw = np.random.default_rng(0).integers(256, size=(1, 2, 6, 8, 3), dtype=np.uint8)
    encoded = observation_codec(spaces.Box(0, 255, (2, 6, 8, 3), np.uint8)).encode(raw)
    np.testing.assert_array_equal(encoded[0, 4], raw[0, 1, :, :, 1])


def test_planes_of_flags_are_not_scaled_like_pixels():
    encoded = observation_codec(spaces.Box(0, 1, (2, 5, 5), np.uint8)).encode(np.ones((1, 2, 5, 5), np.uint8))
    assert network_input(to_tensors(encoded, CPU)).unique().tolist() == [1]


def test_choices_come_before_dimensions_in_a_composite_action():
    parts = [spaces.Box(0, 10, (2,)), spaces.Discrete(3, start=1), spaces.MultiBinary(2)]
    codec = ActionCodec(spaces.Tuple(parts))
    assert (codec.kind, codec.size) == ("hybrid", [3, 2, 2, 2])
    box, choice, flags = unpack(spaces.Tuple(parts), codec.decode(np.float32([[2, 1, 0, -0.5, 3]]))[0])
    assert (box.tolist(), choice, flags.tolist()) == ([2.5, 10], 3, [1, 0])
