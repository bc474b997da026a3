"""The list of passes, and the loop that runs those which a policy needs."""

from gfjax.policy import Policy, Rule
from gfjax.ptq.base import ModelOnData, Options, Pass, Quantization, quantizers_of, with_settings
from gfjax.ptq.calibration import Calibrate
from gfjax.ptq.gptq import Gptq
from gfjax.rounding.quantizer import Quantizer

PASSES: list[Pass] = [Calibrate(), Gptq()]


def passes_for(policy: Policy) -> list[Pass]:
    quantizers = [quantizer for _, quantizer in quantizers_of(policy.rules)]
    return [each for each in PASSES if any(map(each.is_needed, quantizers))]


def run_passes(model: ModelOnData, policy: Policy, options: Options) -> Quantization:
    found = Quantization(policy)
    for each in passes_for(policy):
        found = each(model, found, options)
    return found


def without_data(policy: Policy) -> Policy:
    """The policy as kernels can run it: calibrated scales are 1, and GPTQ's weights are final."""

    def stand_in(quantizer: Quantizer) -> Quantizer:
        for each in PASSES:
            quantizer = each.stand_in(quantizer) if each.is_needed(quantizer) else quantizer
        return quantizer

    def changed(rule: Rule) -> Rule:
        roles = {role: stand_in(quantizer) for role, quantizer in quantizers_of([rule])}
        return with_settings(rule, rule.precision.settings | roles)

    return policy.with_rules(map(changed, policy.rules))
