from hypothesis import given
from hypothesis import strategies as st

from treadle.engines.builtin.kv_cache import RadixCache

CAPACITY = 12
actions = st.lists(st.lists(st.integers(0, 1), max_size=7).map(tuple) | st.integers(0, 5), max_size=60)


@given(actions)
def test_a_held_prefix_keeps_its_slots_and_none_is_lost(actions):
    """A tuple holds that prefix, and a number releases one."""
    slots, held, contents = RadixCache(CAPACITY), [], {}
    for action in actions:
        if isinstance(action, int):
            if held:
                slots.release(held.pop(action % len(held))[0])
            continue
        node, stored = slots.hold(action)
        if len(action) - stored > slots.available:
            slots.release(node)
            continue
        if stored < len(action):
            node = slots.extend(node, action[stored:])
            contents |= {slot: action[: stored + at + 1] for at, slot in enumerate(node.slots)}
        held.append((node, action))
        for node, tokens in held:
            assert [contents[slot] for slot in node.path()] == [tokens[: at + 1] for at in range(len(tokens))]
        assert slots.available == CAPACITY - len({t[: at + 1] for _, t in held for at in range(len(t))})
        assert all(slot < slots.extent for slot in contents)
    for node, _ in held:
        slots.release(node)
    assert sorted(slots.take(CAPACITY)) == list(range(CAPACITY))
