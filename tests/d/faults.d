/* A fault ends its clause, drops what that had recorded, and fires ERROR; the next clause runs. */
int row[2], faults;

BEGIN { zero = 0; printf("lost\n"); trace(1 / zero); }
BEGIN { trace(*(int *)8); }
BEGIN { row[zero + 2] = 1; printf("lost\n"); }
BEGIN { printf("%d faults\n", faults); exit(0); }
ERROR { printf("%s\n", arg4 == DTRACEFLT_DIVZERO ? "division" : arg4 == DTRACEFLT_BADADDR ? "address" : "other"); }
ERROR { faults++; }
