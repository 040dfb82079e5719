"""The settings that a method is given in place of the whole config."""

import math
from dataclasses import dataclass, field

from fedrobust.robustness.defences import Rule


@dataclass(frozen=True)
class Settings:
    """What a method's maths may depend on, besides its own parameters. Nothing here tells of an attack.

    Attributes:
        rounds: `federated.num_rounds`.
        rule: How updates are combined, and the size of a bank.
        keep_own_bank: Each site is to keep a bank of its own beside the shared model.
        own_bank_leads: The method stands in for a bank, so each site is to score mainly by its own.
        shares_good_parts: False under `model.lessons_only`.
        samples_sites: Only some of the sites are asked in each round.
        protects_groups: Privacy protects each group of photos whole.
        clipping_norm: The length to which privacy clips a row, or None without privacy.
    """

    seed: int = 42
    rounds: int = 1
    false_alarm_rate: float = 0.05
    check_labels: bool = True
    rule: Rule = field(default_factory=Rule)
    coreset_ratio: float = 0.1
    num_neighbors: int = 1
    keep_own_bank: bool = False
    own_bank_leads: bool = False
    shares_good_parts: bool = True
    samples_sites: bool = False
    private: bool = False
    protects_groups: bool = False
    clipping_norm: float | None = None

    def upload_rows(self, patches: int) -> int:
        """The rows that a site with that many patches sends in its first round."""
        return min(self.rule.max_rows, math.ceil(self.coreset_ratio * patches))
