"""What the report says about each fault and choice, and the chapter that analyses it."""

EXPLANATIONS = {
    "policy_gradient_sign": (
        "The actor learns the worse action. Minimise -log_prob * advantage, with advantage = target - value.",
        1,
    ),
    "wrong_discount": ("The critic uses another discount. Pass gamma to the agent, and apply it once.", 2),
    "reward_offset": (
        "Rewards are shifted by one step. Store each with the observation and action that produced it.",
        2,
    ),
    "bootstrap_at_termination": (
        "The target bootstraps at a termination. Multiply the next value by 1 - terminated.",
        2,
    ),
    "truncation_as_termination": (
        "The target does not bootstrap at a time limit. Mask the next value by terminated, not by done.",
        4,
    ),
    "bootstrap_from_reset": (
        "At a time limit the target bootstraps from the next episode. Use the final observation instead.",
        4,
    ),
    "autoreset_step": (
        "The critic trains on the step that resets a vector environment. Omit the step after each done from "
        "the loss, or use AutoresetMode.SAME_STEP with the final_obs of info.",
        4,
    ),
    "gae_mask": (
        "The episode mask is missing or one step late. Multiply advantage[t + 1] by 1 - done[t], where "
        "done[t] is terminated or truncated as returned by step t.",
        7,
    ),
    "unexplained_deviation": (
        "The critic converged to values that fit no known fault. Disable reward scaling, clipping and "
        "shaping, and check that predict returns unnormalised values. Then inspect the TD targets.",
        5,
    ),
    "omits_gamma_t": (
        "The actor does not weight step t by gamma^t, so its update is not the discounted policy gradient.",
        4,
    ),
    "advantage_normalisation": (
        "The actor learns from rewards of 1e-6, so advantages are normalised or the optimiser is invariant "
        "to scale. Normalising within small minibatches can reverse the expected update.",
        20,
    ),
}

ADVICE_AFTER_FAULT = "Fix the faults and repeat the audit, since one fault can hide another."
ADVICE_WITHOUT_FAULT = (
    "Train for more updates: take more steps, or shorten the batch. If the errors do not shrink, lower the "
    "learning rate, and disable the entropy bonus and any normalisation of rewards or observations."
)
