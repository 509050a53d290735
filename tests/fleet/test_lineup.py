from types import SimpleNamespace

from gpubench.devices import DeviceInfo
from gpubench.fleet import Member
from gpubench.fleet.lineup import Lineup


def cards(*names):
    return [Member("host", DeviceInfo(kind="cuda", name=name, index=index)) for index, name in enumerate(names)]


def ended(member, status="ok"):
    member.run = SimpleNamespace(complete=True, cases=[SimpleNamespace(status=status, flags=[])])
    return member


def test_one_card_of_each_kind_tunes_and_the_others_take_its_tiles():
    first, other, *rest = members = cards("H100", "A100", "H100", "H100")
    lineup = Lineup(members, {})
    assert lineup.first() == [(first, None), (other, None)]
    assert lineup.after(ended(other)) == []
    assert lineup.after(ended(first)) == [(member, first.run) for member in rest]
    assert lineup.after(ended(rest[0])) == []


def test_without_tuning_all_start_at_once():
    members = cards("H100", "H100")
    assert [start.member for start in Lineup(members, {"tune": False}).first()] == members


def test_a_tuner_that_fails_is_replaced_once():
    sick, second, *rest = members = cards(*["H100"] * 4)
    lineup = Lineup(members, {})
    lineup.first()
    assert lineup.after(sick) == [(second, None)]
    assert lineup.after(ended(second, "wrong")) == [(member, second.run) for member in rest]
