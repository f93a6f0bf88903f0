/* Enumerators count on from the last value given, and serve wherever a constant is needed. */
typedef enum level { LOW = -1, MIDDLE, HIGH = 1 << 3, TOP, } level_t;
level_t chosen;
char room[TOP];

BEGIN
{
	chosen = TOP;
	printf("%d %d %d %d\n", LOW, MIDDLE, chosen, sizeof (room));
	printf("%d %d %d %d\n", ENOENT, SIGKILL, B_TRUE, AF_INET6);
	exit(0);
}
