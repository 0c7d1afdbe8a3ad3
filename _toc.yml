format: jb-book
root: book/index
parts:
  - caption: "Core: the setting"
    chapters:
      - file: book/00-setting
  - caption: "Core: the actor's gradient"
    chapters:
      - file: book/01-policy-gradient
      - file: book/02-td-error
      - file: book/03-variance
      - file: book/04-sampled-states
  - caption: "Core: approximate critics"
    chapters:
      - file: book/05-td-fixed-point
      - file: book/06-critic-bias
      - file: book/07-bootstrapping
      - file: book/08-compatible
  - caption: "Core: two timescales"
    chapters:
      - file: book/primer
      - file: book/09-tracking
      - file: book/10-ode-limit
      - file: book/11-equal-steps
  - caption: Shared and replayed data
    chapters:
      - file: book/12-markov-noise
      - file: book/13-replay
      - file: book/14-emphatic
  - caption: Average reward
    chapters:
      - file: book/15-poisson
      - file: book/16-average-reward
  - caption: Your own model
    chapters:
      - file: book/17-your-own-mdp
  - caption: From gradients to PPO and SAC
    chapters:
      - file: book/18-gradient-domination
      - file: book/19-natural-actor-critic
      - file: book/20-trust-regions
      - file: book/21-entropy
      - file: book/22-continuous-actions
  - caption: Rates and stable critics
    chapters:
      - file: book/23-finite-time
      - file: book/24-actor-rate
      - file: book/25-gradient-td
  - caption: Your own algorithm
    chapters:
      - file: book/26-your-own-algorithm
  - caption: Reference
    chapters:
      - file: book/notation
      - file: book/glossary
      - file: book/running
      - file: book/results
      - file: book/teachers
      - file: book/large-ensembles
      - file: book/api
      - file: book/references
