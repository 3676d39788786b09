from espflock.training.doctor_checks import run_checks as run_checks
