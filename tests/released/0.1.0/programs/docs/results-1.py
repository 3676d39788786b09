from espflock import api

first, second = (run["run"] for run in api.runs()["runs"][-2:])
print(api.runs(first, second)["differing"])
print(api.report(second, "second.html")["report"])
