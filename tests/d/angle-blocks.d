/* A block may be written < ... ; >, with comparisons, shifts and braces inside. */
BEGIN < n = 8 >> 1; >
BEGIN /n / 2 > 1/ < printf("%d %d\n", n > 3, n < 3); if (n > 0) { printf("inside\n"); } >
BEGIN/n/<exit(0);>
