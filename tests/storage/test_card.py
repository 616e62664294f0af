from lifelong import Learner
from lifelong.storage.card import GENERATED_MARKER
from tests.export.support import make_mixed_table


def test_save_regenerates_model_card_until_marker_is_removed(tmp_path):
    learner, card_path = Learner(features=128), tmp_path / "model" / "README.md"
    learner.learn(make_mixed_table("cat", "<b>|dog"))
    learner.save(card_path.parent)
    assert "| cat | 25 |" in card_path.read_text() and "<b>" not in card_path.read_text()
    learner.forget("cat")
    learner.save(card_path.parent)
    assert "| cat" not in card_path.read_text()
    card_path.write_text(edited_text := card_path.read_text().replace(GENERATED_MARKER, "Edited by the user."))
    learner.save(card_path.parent)
    assert card_path.read_text() == edited_text
