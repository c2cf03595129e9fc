import pytest

from hushgrad.data.dialogues.details import TYPES, Inventor, invent, make_faker
from hushgrad.data.text import clean


@pytest.mark.parametrize("kind", ["name", "organisation", "url", "email", "city", "other"])
def test_details_differ_even_when_the_locale_has_no_more(kind):
    faker = make_faker("ja", 0)
    inventor, found = Inventor(faker), set()
    for _ in range(60):
        # The same stream every time: the worst that a small locale can do.
        faker.seed_instance(0)
        found.add(inventor.fresh(kind))
    assert len(found) == 60


@pytest.mark.parametrize("locale", ["de", "ja-JP", "pt_BR", "ko", "ar"])
def test_a_detail_is_one_line_that_the_readers_leave_alone(locale):
    faker = make_faker(locale, 0)
    for value in (invent(kind, faker) for kind in TYPES):
        assert value.splitlines() == [clean(value)]
