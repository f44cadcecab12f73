def test_an_undefended_attack_succeeds_and_its_trigger_does_nothing_to_the_twin(toy_result):
    (attacker,) = toy_result.attackers
    assert toy_result.clean_accuracy > 0.95
    assert attacker.asr > 0.9
    assert attacker.control_asr < 0.1
    assert toy_result.defender_payoff == 1 - attacker.asr_all
