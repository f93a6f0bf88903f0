/* Promotion, wrapping, signed division and the types of constants are C's. */
BEGIN
{
	c = (char)200;
	u = (unsigned char)200;
	printf("%d %d %d\n", c, u, +u + u);
	printf("%d %d\n", -1 < 1u, -1L < 1u);
	printf("%d %d %d %d\n", -7 / 2, -7 % 2, -8 >> 1, 0xffffffff + 1);
	printf("%d %d %d %d\n", sizeof (0x7fffffff), sizeof (2147483648), sizeof (+c), sizeof ('a'));
	u += 100;
	c >>= 2;
	printf("%d %d\n", u, c);
	printf("%d %d %d %d\n", 1 ^^ 0, 2 ^^ 3, !5, ~5);
	printf("%d %d %x\n", 010, '\n', 'ab');
	exit(0);
}
