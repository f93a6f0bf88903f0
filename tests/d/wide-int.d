/* Arithmetic on int is carried in 64 bits, and cut only when it is stored, recorded or cast. */
long nanoseconds;
int cut;

BEGIN
{
	seconds = 5;
	nanoseconds = seconds * 1000000000;
	cut = seconds * 1000000000;
	printf("%d %d %d\n", nanoseconds, cut, (int)nanoseconds == cut);
	/* An int that was not declared keeps all 64 bits too. */
	total = 0;
	total += nanoseconds;
	total = total + 1;
	printf("%d\n", total + 0L);
	/* The sum of two bytes is computed as in C, and as in DTrace its type is still a byte. */
	byte = (uint8_t)200;
	printf("%d %d %d\n", byte + byte, (int)(byte + byte), (byte + byte) / 2);
	exit(0);
}
