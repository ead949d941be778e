-- What about this machine helps or hurts a measurement, with remedies.

SELECT name, status, detail, remedy FROM preflight();
