/* Bit-fields share storage, keep their sign and wrap at their width. */
union {
	struct {
		unsigned low : 4;
		int middle : 4;
		unsigned : 8;
		unsigned high : 16;
		long wide : 40;
	} f;
	uint32_t word;
} u;

BEGIN
{
	u.f.low = 17;
	u.f.middle = 15;
	u.f.high = 0xabcd;
	u.f.wide = -3;
	printf("%d %d %x %d %d\n", u.f.low, u.f.middle, u.word, u.f.wide, sizeof (u));
	printf("%d ", u.f.low--);
	printf("%d ", --u.f.low);
	printf("%d %x\n", u.f.middle += 3, u.word);
	exit(0);
}
