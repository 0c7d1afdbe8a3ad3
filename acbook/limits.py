"""Resource limits. A request that exceeds one is refused; assign to it to allow more.

Each is read at the time of the call, as in ``acbook.limits.MAX_MEMORY_BYTES = 16 * 2**30``.
"""

#: Bytes that one request may allocate.
MAX_MEMORY_BYTES = 4 * 2**30
#: Rows of a square matrix that is stored and factorised densely.
MAX_DENSE_ROWS = 2000
#: Extended-precision multiplications in one linear solve. The default takes about ten seconds.
MAX_ELIMINATION_OPERATIONS = 50_000_000
#: ``n`` of an n-step return, ``steps`` and ``time_limit`` in ``compute_expected_update``, and the length of
#: an episode in ``collect_groups``.
MAX_RETURN_STEPS = 100_000
#: Squarings of the transition matrix in ``mixing_time``. Above 1,250 states fewer are used, down to 50.
MAX_SQUARINGS = 200
#: Effective parameters in ``critical_ratio``, whose eigenproblem has one row for each pair of them.
MAX_PENCIL_ROWS = 60
#: Solver steps in one ``flow`` or ``slow_flow``, or in the search for a nonlinear critic's fixed point.
MAX_ODE_STEPS = 50_000
#: Mean-field evaluations in one line of the report of ``diagnose``.
MAX_DIAGNOSIS_EVALUATIONS = 600
#: Those evaluations times the size of each.
MAX_DIAGNOSIS_OPERATIONS = 30_000_000
