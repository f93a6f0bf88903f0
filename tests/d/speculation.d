/* Only what is committed is printed, at the time of the commit. */
#pragma D option nspec=2

BEGIN { kept = speculation(); dropped = speculation(); }
BEGIN { speculate(kept); printf("kept\n"); }
BEGIN { speculate(dropped); printf("dropped\n"); }
BEGIN { printf("first\n"); }
BEGIN { commit(kept); }
BEGIN { discard(dropped); }
BEGIN { exit(0); }
