// Adds as a tensor core does. Each product, and c, is cut toward zero ALIGN bits below the
// largest exponent among them. The terms are then added exactly. A sum of zero is +0.
module dot_aligned_sum #(
    parameter LANES = 16,
    parameter ALIGN = 25,
    parameter EXP = 6,      // of a product
    parameter DIGITS = 22,  // of a product, with two before the point
    parameter C_EXP = 8,
    parameter C_DIGITS = 24,  // with one before the point
    parameter SCALE_EXP = 1,
    parameter SCALE_DIGITS = 1,
    // With their offsets, the exponents of c and of the scaled products have one bias.
    parameter OFFSET = 0,
    parameter C_OFFSET = 0,
    parameter LOWEST = 0,  // terms are never aligned to a lower exponent
    parameter SUM_EXP = 8,
    // This follows from the above.
    parameter SUM_DIGITS = ALIGN + $clog2(4 * LANES + 2)
) (
    input  wire [LANES*(EXP+DIGITS+4)-1:0]   products,
    input  wire [SCALE_EXP+SCALE_DIGITS+3:0] scale,  // of every product: a power of two, or NaN
    input  wire [C_EXP+C_DIGITS+3:0]         c,
    output wire [SUM_EXP+SUM_DIGITS+3:0]     sum
);
  localparam PRODUCT = EXP + DIGITS + 4;
  localparam TERM = ALIGN + 2;
  localparam REACH = $clog2((1 << EXP) + TERM);
  // A term has its sign bit inverted, which spares extending it. This undoes that for them all.
  localparam [SUM_DIGITS:0] CORRECTION = -(LANES + 1) << TERM;

  wire                c_nan, c_inf, c_zero, c_sign;
  wire [C_EXP-1:0]    c_exponent;
  wire [C_DIGITS-1:0] c_significand;
  assign {c_nan, c_inf, c_zero, c_sign, c_exponent, c_significand} = c;
  wire [SUM_EXP-1:0] c_place = c_exponent + C_OFFSET;
  wire [SUM_EXP-1:0] origin = scale[SCALE_DIGITS+:SCALE_EXP] + OFFSET;

  reg nan, infinite, zero, sign;  // of one product, as are the next two
  reg [EXP-1:0]         exponent;
  reg [DIGITS-1:0]      significand;
  reg                   any_nan, plus_inf, minus_inf, all_zero;
  reg [2*LANES*EXP-1:0] tree;  // node i is the larger of nodes 2i and 2i + 1
  reg [EXP-1:0]         left, right;
  reg [SUM_EXP-1:0]     top, height;
  reg [REACH-1:0]       reach, below;
  reg [TERM-1:0]        term;
  reg [SUM_DIGITS:0]    total;
  integer i;

  always @* begin
    any_nan = c_nan || scale[SCALE_EXP+SCALE_DIGITS+3];
    plus_inf = c_inf && !c_sign;
    minus_inf = c_inf && c_sign;
    all_zero = 1'b1;
    tree = 0;
    for (i = 0; i < LANES; i = i + 1) begin
      {nan, infinite, zero, sign, exponent, significand} = products[i*PRODUCT+:PRODUCT];
      any_nan = any_nan || nan;
      plus_inf = plus_inf || (infinite && !sign);
      minus_inf = minus_inf || (infinite && sign);
      all_zero = all_zero && zero;
      if (!zero) tree[(LANES+i)*EXP+:EXP] = exponent;
    end

    // The largest exponent. Zeros take no part.
    for (i = LANES - 1; i > 0; i = i - 1) begin
      {left, right} = tree[2*i*EXP+:2*EXP];
      tree[i*EXP+:EXP] = left > right ? left : right;
    end
    top = all_zero ? 1'b0 : origin + tree[EXP+:EXP];
    if (!c_zero && c_place > top) top = c_place;
    if (LOWEST > top) top = LOWEST;

    // The same exponent as the products count theirs. Beyond the reach, all of them vanish.
    height = top - origin;
    reach = |(height >> REACH) ? {REACH{1'b1}} : height;

    term = {c_significand, {(ALIGN + 1) {1'b0}}} >> C_DIGITS;
    term = term >> (top - c_place);
    total = CORRECTION + {!c_sign, term ^ {TERM{c_sign}}} + c_sign;
    for (i = 0; i < LANES; i = i + 1) begin
      {sign, exponent, significand} = products[i*PRODUCT+:PRODUCT-3];
      below = reach - exponent;
      term = {significand, {TERM{1'b0}}} >> DIGITS;
      term = term >> below;
      total = total + {!sign, term ^ {TERM{sign}}} + sign;
    end
  end

  wire                  negative = total[SUM_DIGITS];
  wire [SUM_DIGITS-1:0] magnitude = (total[SUM_DIGITS-1:0] ^ {SUM_DIGITS{negative}}) + negative;
  wire                  any_inf = plus_inf || minus_inf;
  wire                  sum_nan = any_nan || (plus_inf && minus_inf);
  wire                  sum_sign = minus_inf || (negative && !plus_inf);

  assign sum = {sum_nan, any_inf, !any_inf && ~|total, sum_sign, top, magnitude};
endmodule
