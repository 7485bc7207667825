"""The default attacks on a language model share one forward pass of each model."""

import tiny_language

from leakmeter.attacks import Need, load_attack_catalog
from leakmeter.membership.validity import REPEAT_QUERY_COUNT


def test_default_audit_runs_all_cheap_attacks_on_one_pass_per_model():
    target, reference = tiny_language.get_tuned_model(), tiny_language.get_base_model()
    with (
        tiny_language.record_forward_shapes(target) as target_shapes,
        tiny_language.record_forward_shapes(reference) as reference_shapes,
    ):
        report = tiny_language.run_audit()
    expected_ids = {
        attack.id
        for attack in load_attack_catalog("language").values()
        if not attack.passes and not attack.needs & {Need.PROMPTS, Need.PREFERENCES}
    }
    assert {attack.id for attack in report.result.get_attacks_by_status("ran")} == expected_ids
    assert report.result.headline.attacks == ["learned"]
    text_counts = [
        sum(text_count for text_count, token_count in shapes if token_count > 1)
        for shapes in (target_shapes, reference_shapes)
    ]
    assert text_counts == [len(report.scores) + REPEAT_QUERY_COUNT, len(report.scores)]
    assert report.result.model.queries == text_counts[0]
